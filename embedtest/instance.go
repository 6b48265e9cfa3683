package embedtest

import (
	"context"
	"crypto/tls"
	"errors"
	"net/http"
	"slices"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/etcdhttp"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/watchstream/etcdwatch/embedtest/internal/bubble"
)

var errStopped = errors.New("the member has stopped")

// An instance is one run of a member, from a start to a stop.
//
// It serves etcd's own gRPC and peer handlers on listeners of ours. embed's
// listeners cannot be cut: on closing they wait seconds for open streams, and
// for ever for a connection that has said nothing.
type instance struct {
	etcd    *embed.Etcd
	grpc    *grpc.Server
	local   *clientv3.Client // what the lock and election services call the server with
	peers   *http.Server
	clients resources // in-process clients, which cannot outlive their server

	// unroute closes its connections to peers, if those are in memory.
	unroute func()

	ctx     context.Context // ends when the instance starts to stop
	cancel  context.CancelFunc
	running sync.WaitGroup
	calls   sync.RWMutex // read-held by calls into the server, which must not meet a closed store

	ready    chan struct{} // closed once it serves clients or has failed to
	readyErr error
}

// startInstance returns at once. The instance takes clients when it has joined
// a quorum, as etcd does, and open is closed.
func startInstance(m *Member, cfg *embed.Config, open <-chan struct{}) (*instance, error) {
	var serverTLS *tls.Config
	if !cfg.ClientTLSInfo.Empty() {
		var err error
		if serverTLS, err = cfg.ClientTLSInfo.ServerConfig(); err != nil {
			return nil, err
		}
	}
	etcd, err := embed.StartEtcd(cfg)
	if err != nil {
		return nil, err
	}
	in := &instance{etcd: etcd, local: v3client.New(etcd.Server), ready: make(chan struct{})}
	in.grpc = in.newGRPCServer(m, cfg, serverTLS)
	in.ctx, in.cancel = context.WithCancel(context.Background())
	in.peers = newPeerServer(in.ctx, m, etcdhttp.NewPeerHandler(etcd.GetLogger(), etcd.Server))

	if m.cluster.virtual {
		in.unroute, err = bubble.RoutePeers(etcd.Server)
		if err := errors.Join(err, bubble.SuperviseStore(etcd.Server)); err != nil {
			return nil, errors.Join(err, in.stop())
		}
	}
	peerListener, err := listen(m.peerPort.addr)
	if err != nil {
		return nil, errors.Join(err, in.stop())
	}
	in.running.Go(func() { _ = in.peers.Serve(peerListener) })
	in.running.Go(func() {
		l, err := in.listenWhenReady(m.clientPort.addr, open)
		in.readyErr = err
		close(in.ready)
		if err == nil {
			_ = in.grpc.Serve(l)
		}
	})
	return in, nil
}

func (in *instance) newGRPCServer(m *Member, cfg *embed.Config, serverTLS *tls.Config) *grpc.Server {
	opts := []grpc.ServerOption{grpc.WaitForHandlers(true)}
	if cfg.GRPCKeepAliveMinTime > 0 {
		opts = append(opts, grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: cfg.GRPCKeepAliveMinTime}))
	}
	if cfg.GRPCKeepAliveInterval > 0 && cfg.GRPCKeepAliveTimeout > 0 {
		opts = append(opts, grpc.KeepaliveParams(keepalive.ServerParameters{
			Time:    cfg.GRPCKeepAliveInterval,
			Timeout: cfg.GRPCKeepAliveTimeout,
		}))
	}
	server := v3rpc.Server(in.etcd.Server, serverTLS, m.awaitStore, slices.Concat(opts, cfg.GRPCAdditionalServerOptions)...)
	v3electionpb.RegisterElectionServer(server, v3election.NewElectionServer(in.local))
	v3lockpb.RegisterLockServer(server, v3lock.NewLockServer(in.local))
	if cfg.ServiceRegister != nil {
		cfg.ServiceRegister(server)
	}
	return server
}

func (in *instance) listenWhenReady(addr string, open <-chan struct{}) (*listener, error) {
	for _, step := range []<-chan struct{}{in.etcd.Server.ReadyNotify(), open} {
		select {
		case <-step:
		case <-in.etcd.Server.StoppingNotify():
			return nil, errStopped
		case <-in.ctx.Done():
			return nil, errStopped
		}
	}
	return listen(addr)
}

// asRoot calls f with root's rights and a context that also ends if the instance stops.
func (in *instance) asRoot(ctx context.Context, f func(context.Context, *etcdserver.EtcdServer) error) error {
	in.calls.RLock()
	defer in.calls.RUnlock()
	if in.ctx.Err() != nil {
		return errStopped
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(in.ctx, cancel)()
	return f(in.etcd.Server.AuthStore().WithRoot(ctx), in.etcd.Server)
}

// stop cuts all connections and then stops the server. Its error names an
// in-process client that would not close.
func (in *instance) stop() error {
	in.cancel()
	err := in.clients.close()
	_ = in.peers.Close()
	in.grpc.Stop()
	in.running.Wait()
	_ = in.local.Close() // its error says only that its context has ended

	in.calls.Lock()
	defer in.calls.Unlock()
	// Close alone would spend seconds offering leadership to unreachable peers.
	in.etcd.Server.HardStop()
	in.etcd.Close()
	if in.unroute != nil {
		in.unroute()
	}
	return err
}

package serve

import (
	"context"
	"errors"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
)

// goAwayTime is how long gRPC is given to tell every connection that it takes no more streams.
const goAwayTime = 100 * time.Millisecond

// handshakeTime is how long connections have to finish their handshakes once a shutdown has begun.
const handshakeTime = 100 * time.Millisecond

// A connection that has been silent for pingInterval is pinged, so that a balancer does not close it as
// idle. It is closed if it stays silent for pingTimeout.
const pingInterval, pingTimeout = 20 * time.Second, 20 * time.Second

// With windows of a fixed size, gRPC does not answer each request with a ping that measures the link. These
// let the largest request that etcd takes by default through without a wait.
const streamWindow, connectionWindow = 2 << 20, 16 << 20

// ProxyConfig configures a [Proxy]. The zero value will do.
type ProxyConfig struct {
	// AdvertiseURL takes the place of every member's client URLs in the member list, so that
	// clients with auto-sync stay with the proxy.
	AdvertiseURL string
	// Limits are those of the Watch service.
	Limits []Option
	// ServerOptions are for the gRPC server, such as its credentials. They must not set a codec.
	ServerOptions []grpc.ServerOption
}

// Proxy is a gRPC server that stands in for an etcd cluster. A [Server] has the watches. Every
// other call, also of a service that is not known here, is passed on unchanged to a member that is well.
type Proxy struct {
	grpc    *grpc.Server
	watches *Server
	// handshakes ends when connections that are still in their handshake are to be closed.
	handshakes    context.Context
	endHandshakes context.CancelFunc
}

// NewProxy returns a proxy in front of cli, which must come from [watchstream.NewClient] and have
// no login of its own. Its message limits become the proxy's.
func NewProxy(cli *clientv3.Client, cfg ProxyConfig) (*Proxy, error) {
	w := watchstream.WatcherOf(cli)
	switch {
	case w == nil || cli.ActiveConnection() == nil:
		return nil, errors.New("serve: the client has no watchstream.Watcher or no connection: make it with watchstream.NewClient")
	case cli.Username != "" || clientcompat.HasToken(cli):
		return nil, errors.New("serve: the client has a login, which every client of the proxy would get: leave it out")
	}
	if err := checkAdvertiseURL(cfg.AdvertiseURL); err != nil {
		return nil, err
	}
	watches, err := NewServer(w, cfg.Limits...)
	if err != nil {
		return nil, err
	}
	f := newForwarder(cli, cfg.AdvertiseURL, watches.closing)
	server := grpc.NewServer(slices.Concat([]grpc.ServerOption{
		grpc.ForceServerCodecV2(codec{}),
		grpc.UnknownServiceHandler(f.forward),
		grpc.MaxRecvMsgSize(clientcompat.StreamOf(cli).MaxSend),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: pingInterval, Timeout: pingTimeout}),
		// gRPC's default would hang up on clients that ping as often as etcd lets them.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second, PermitWithoutStream: true}),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		// Most connections are idle, and there may be tens of thousands.
		grpc.ReadBufferSize(4 << 10),
	}, cfg.ServerOptions)...)
	pb.RegisterWatchServer(server, watches)
	p := &Proxy{grpc: server, watches: watches}
	p.handshakes, p.endHandshakes = context.WithCancel(context.Background())
	return p, nil
}

func checkAdvertiseURL(advertise string) error {
	if advertise == "" {
		return nil
	}
	bare := !strings.Contains(advertise, "://")
	if bare {
		advertise = "http://" + advertise
	}
	u, err := url.Parse(advertise)
	// Clients dial a bare address as it stands, so not even a slash may follow its port.
	if err != nil || u.Hostname() == "" || !isPort(u.Port()) || u.User != nil || (u.Scheme != "http" && u.Scheme != "https") ||
		(bare && !strings.HasSuffix(advertise, u.Host)) {
		return errors.New("serve: the advertised URL must be host:port, http://host:port or https://host:port")
	}
	return nil
}

func isPort(s string) bool {
	n, err := strconv.ParseUint(s, 10, 16)
	return err == nil && n > 0
}

// Serve accepts connections on l until the proxy is shut down, and then returns nil.
func (p *Proxy) Serve(l net.Listener) error {
	if err := p.grpc.Serve(listener{l, p.handshakes}); !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

// Shutdown stops listening, tells clients to reconnect, and waits for the calls in flight. When ctx
// ends it cuts the connections that are left. It leaves the proxy's own client open.
func (p *Proxy) Shutdown(ctx context.Context) {
	stop := context.AfterFunc(ctx, p.grpc.Stop)
	defer stop()
	defer p.watches.Close()
	late := time.AfterFunc(handshakeTime, p.endHandshakes)
	defer late.Stop()
	// A client that heard of its stream first would open the next on the same connection, and log in for nothing.
	later := time.AfterFunc(handshakeTime+goAwayTime, p.watches.Close)
	defer later.Stop()
	p.grpc.GracefulStop()
}

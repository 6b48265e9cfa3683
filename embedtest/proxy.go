package embedtest

import (
	"context"
	"errors"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/proxy/grpcproxy"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
)

// A Proxy is etcd's grpc-proxy in front of a cluster. It uses TLS if the
// cluster does, and passes its clients' tokens on.
type Proxy struct {
	endpoint string
	resource resource
}

// NewProxy starts a proxy of all voting members, which closes with the cluster.
// The proxy follows the leader with watches of its own, and [Cluster.Watchers]
// counts them.
func (c *Cluster) NewProxy() (*Proxy, error) {
	p, err := c.startProxy()
	if err == nil {
		err = c.resources.add(p.resource)
	}
	if err != nil {
		return nil, failed("start a proxy", err)
	}
	return p, nil
}

// Endpoint is the "host:port" that clients dial.
func (p *Proxy) Endpoint() string { return p.endpoint }

// Close cuts the proxy's connections and stops it. It is idempotent.
func (p *Proxy) Close() error {
	return failed("close", closeAll(p.resource))
}

// leaderKey is what grpc-proxy watches to learn that the leader is lost.
const leaderKey = "__lostleader"

// A rootForLeader is a proxy's Watcher on a cluster with authentication. The
// proxy's own watches have no token, so etcd would refuse them ten times a
// second, and a stock Watcher that closes just after a refusal can hang.
type rootForLeader struct {
	clientv3.Watcher
	root *clientv3.Client
}

func (w rootForLeader) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	if key == leaderKey {
		return w.root.Watch(ctx, key, opts...)
	}
	return w.Watcher.Watch(ctx, key, opts...)
}

func (w rootForLeader) Close() error { return errors.Join(w.Watcher.Close(), w.root.Close()) }

func (c *Cluster) newUpstream() (*clientv3.Client, error) {
	cfg := c.anonymousConfig()
	cfg.Logger = c.opts.logger.Named("proxy")
	reconnectQuickly(&cfg)
	rootCfg := cfg
	rootCfg.Username, rootCfg.Password = RootUser, RootPassword
	cfg.DialOptions = slices.Concat(cfg.DialOptions, []grpc.DialOption{
		grpc.WithUnaryInterceptor(grpcproxy.AuthUnaryClientInterceptor),
		grpc.WithStreamInterceptor(grpcproxy.AuthStreamClientInterceptor),
	})
	upstream, err := clientv3.New(cfg)
	if err != nil || !c.opts.auth {
		return upstream, err
	}
	root, err := clientv3.New(rootCfg)
	if err != nil {
		return nil, errors.Join(err, upstream.Close())
	}
	upstream.Watcher = rootForLeader{upstream.Watcher, root}
	return upstream, nil
}

func (c *Cluster) startProxy() (*Proxy, error) {
	if err := c.usable(); err != nil {
		return nil, err
	}
	opts := []grpc.ServerOption{grpc.WaitForHandlers(true)}
	if c.certs != nil {
		serverTLS, err := c.certs.server.ServerConfig()
		if err != nil {
			return nil, err
		}
		opts = append(opts, grpc.Creds(credentials.NewTLS(serverTLS)))
	}
	l, err := listen(freeAddr())
	if err != nil {
		return nil, err
	}
	upstream, err := c.newUpstream()
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}

	ctx, cancel := context.WithCancel(context.Background())
	kv, kvDone := grpcproxy.NewKvProxy(upstream)
	watch, watchDone := grpcproxy.NewWatchProxy(ctx, upstream.GetLogger(), upstream)
	lease, leaseDone := grpcproxy.NewLeaseProxy(ctx, upstream)
	cluster, clusterDone := grpcproxy.NewClusterProxy(upstream.GetLogger(), upstream, "", "")
	server := grpc.NewServer(opts...)
	pb.RegisterKVServer(server, kv)
	pb.RegisterWatchServer(server, watch)
	pb.RegisterLeaseServer(server, lease)
	pb.RegisterClusterServer(server, cluster)
	pb.RegisterAuthServer(server, grpcproxy.NewAuthProxy(upstream))
	pb.RegisterMaintenanceServer(server, grpcproxy.NewMaintenanceProxy(upstream))

	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(l) })
	stop := sync.OnceFunc(func() {
		// Clients must see a dead proxy, not the errors of a dying one.
		_ = l.Close()
		cancel()
		_ = upstream.Close()
		server.Stop()
		serving.Wait()
		for _, done := range []<-chan struct{}{kvDone, watchDone, leaseDone, clusterDone} {
			<-done
		}
	})
	stopped := func() bool { return ctx.Err() != nil }
	return &Proxy{l.Addr().String(), resource{"a proxy", stop, stopped}}, nil
}

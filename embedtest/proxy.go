package embedtest

import (
	"context"
	"errors"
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
	upstream *clientv3.Client
	close    func()
}

// NewProxy starts a proxy of all voting members, which closes with the cluster.
// The proxy follows the leader with watches of its own, and [Cluster.Watchers]
// counts them.
func (c *Cluster) NewProxy() (*Proxy, error) {
	p, err := c.startProxy()
	if err == nil {
		err = c.resources.add(resource{"a proxy", p.close, func() bool { return p.upstream.Ctx().Err() != nil }})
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
	p.close()
	return nil
}

func (c *Cluster) startProxy() (*Proxy, error) {
	if c.ctx.Err() != nil {
		return nil, errClosed
	}
	opts := []grpc.ServerOption{grpc.WaitForHandlers(true)}
	if c.certs != nil {
		serverTLS, err := c.certs.server.ServerConfig()
		if err != nil {
			return nil, err
		}
		opts = append(opts, grpc.Creds(credentials.NewTLS(serverTLS)))
	}
	l, err := listen(anyLoopbackPort)
	if err != nil {
		return nil, err
	}
	cfg := c.clientConfig()
	cfg.Logger = c.opts.logger.Named("proxy")
	cfg.DialOptions = []grpc.DialOption{
		grpc.WithUnaryInterceptor(grpcproxy.AuthUnaryClientInterceptor),
		grpc.WithStreamInterceptor(grpcproxy.AuthStreamClientInterceptor),
	}
	reconnectQuickly(&cfg)
	upstream, err := clientv3.New(cfg)
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}

	ctx, cancel := context.WithCancel(context.Background())
	kv, kvDone := grpcproxy.NewKvProxy(upstream)
	watch, watchDone := grpcproxy.NewWatchProxy(ctx, cfg.Logger, upstream)
	lease, leaseDone := grpcproxy.NewLeaseProxy(ctx, upstream)
	cluster, clusterDone := grpcproxy.NewClusterProxy(cfg.Logger, upstream, "", "")
	server := grpc.NewServer(opts...)
	pb.RegisterKVServer(server, kv)
	pb.RegisterWatchServer(server, watch)
	pb.RegisterLeaseServer(server, lease)
	pb.RegisterClusterServer(server, cluster)
	pb.RegisterAuthServer(server, grpcproxy.NewAuthProxy(upstream))
	pb.RegisterMaintenanceServer(server, grpcproxy.NewMaintenanceProxy(upstream))

	var serving sync.WaitGroup
	serving.Go(func() { _ = server.Serve(l) })
	return &Proxy{endpoint: l.Addr().String(), upstream: upstream, close: sync.OnceFunc(func() {
		// Clients must see a dead proxy, not the errors of a dying one.
		_ = l.Close()
		cancel()
		_ = upstream.Close()
		server.Stop()
		serving.Wait()
		for _, done := range []<-chan struct{}{kvDone, watchDone, leaseDone, clusterDone} {
			<-done
		}
	})}, nil
}

package main

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/cmd/watchproxy/internal/gateway"
	"github.com/watchstream/etcdwatch/cmd/watchproxy/internal/port"
	"github.com/watchstream/etcdwatch/watchstream/serve"
	"github.com/watchstream/etcdwatch/watchstream/serve/servemetrics"
)

// clientServer is all that is served on --listen-addr.
type clientServer struct {
	logger   *zap.Logger
	security *serverTLS
	proxy    *serve.Proxy
	metrics  *servemetrics.Collector
	gateway  *http.Server
	// port is set by start.
	port *port.Port
}

func (f *flags) newClientServer(cli *clientv3.Client, upstream *upstreamTLS, logger *zap.Logger) (*clientServer, error) {
	s := &clientServer{logger: logger, metrics: servemetrics.NewCollector()}
	var err error
	if s.security, err = f.serverTLS(logger); err != nil {
		return nil, err
	}
	if s.proxy, err = f.newProxy(cli, s.metrics); err != nil {
		return nil, err
	}
	s.gateway, err = gateway.NewServer(gateway.Config{
		Etcd: cli, DialMember: upstream.dial,
		Relay:           func(client net.Conn) (net.Conn, error) { return s.port.Relay(client) },
		MaxRequestBytes: int(f.maxSendBytes), MaxStreams: f.maxStreams,
	})
	if err != nil {
		return nil, err
	}
	s.gateway.ErrorLog = newHTTPLog(logger)
	return s, nil
}

// start serves on l until shutdown, which is to follow the end of ctx. It calls failed if it cannot go on.
func (s *clientServer) start(ctx context.Context, l net.Listener, failed func(error)) {
	var tlsConfig func() *tls.Config
	if s.security != nil {
		tlsConfig = s.security.config
	}
	s.port = port.New(l, tlsConfig, s.logger)
	run := func(serve func(net.Listener) error, l net.Listener) {
		if err := serve(l); ctx.Err() == nil {
			failed(err)
		}
	}
	go run(s.proxy.Serve, s.metrics.Listener(s.port.GRPC()))
	go run(s.gateway.Serve, s.port.HTTP())
	go s.security.closeRevoked(ctx, s.port)
}

// shutdown waits for the calls in flight until ctx ends.
func (s *clientServer) shutdown(ctx context.Context) {
	var both sync.WaitGroup
	both.Go(func() { s.proxy.Shutdown(ctx) })
	both.Go(func() { _ = s.gateway.Shutdown(ctx) }) // what is left is cut off when the process ends
	both.Wait()
}

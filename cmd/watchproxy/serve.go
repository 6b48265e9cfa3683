package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	_ "google.golang.org/grpc/encoding/gzip" // etcd takes compressed requests

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/watchproxy/internal/port"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
	"github.com/watchstream/etcdwatch/watchstream/serve/servemetrics"
)

// signalContext ends with the cause that the process is to exit with. A second signal kills it.
func signalContext() (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		defer signal.Stop(signals)
		select {
		case s := <-signals:
			if s == os.Interrupt {
				cancel(terminal.Exit(terminal.Interrupted, errors.New("interrupted")))
			}
			cancel(nil)
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}

// outcome is nil if ctx was ended by SIGTERM.
func outcome(ctx context.Context) error {
	if err := context.Cause(ctx); !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}

// serve runs the proxy until ctx ends.
func (f *flags) serve(ctx context.Context, logger *zap.Logger) error {
	upstream, err := f.upstreamTLS(logger)
	if err != nil {
		return err
	}
	cli, err := f.newClient(upstream, logger)
	if err != nil {
		return err
	}
	defer cli.Close() //nolint:errcheck // it reports only that its context has ended
	server, err := f.newClientServer(cli, upstream, logger)
	if err != nil {
		return err
	}
	clients, err := terminal.Listen("--listen-addr", f.listenAddr, f.certFile != "")
	if err != nil {
		return err
	}
	defer clients.Close() //nolint:errcheck // the proxy has closed it, if it came to serve
	if f.isOwnEndpoint(clients.Addr()) {
		return errors.New("--endpoints has the proxy's own address: list the members of etcd")
	}

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	failed := func(err error) { fail(terminal.Exit(terminal.Failed, err)) }
	serving := []zap.Field{zap.Stringer("listen-addr", clients.Addr()), zap.Strings("endpoints", f.endpoints), zap.String("version", ownVersion())}
	if f.metricsAddr != "" {
		l, err := terminal.Listen("--metrics-addr", f.metricsAddr, false)
		if err != nil {
			return err
		}
		web := newWebServer(ctx, cli, server.metrics)
		web.ErrorLog = newHTTPLog(logger)
		if f.enablePprof {
			web.Handler = withProfiles(web.Handler)
		}
		defer web.Close() //nolint:errcheck // the process is ending
		go func() { failed(web.Serve(l)) }()
		serving = append(serving, zap.Stringer("metrics-addr", l.Addr()))
	}
	if err := f.awaitEtcd(ctx, cli); ctx.Err() != nil {
		return outcome(ctx)
	} else if err != nil {
		return terminal.Exit(terminal.NoConnection, err)
	}

	if len(f.unknownVariables) > 0 {
		logger.Warn("ignoring variables that match no flag", zap.Strings("names", f.unknownVariables))
	}
	server.start(ctx, clients, failed)
	logger.Info("serving", serving...)
	<-ctx.Done()
	logger.Info("draining")
	drain, cancel := context.WithTimeout(context.Background(), f.drainTimeout)
	defer cancel()
	server.shutdown(drain)
	return outcome(ctx)
}

func (f *flags) newClient(upstream *upstreamTLS, logger *zap.Logger) (*clientv3.Client, error) {
	opts := []watchstream.Option{watchstream.WithBacklogBudget(int64(f.backlogBudget))}
	if len(f.sharedPrefixes) > 0 {
		opts = append(opts, watchstream.WithSharedPrefix(f.sharedPrefixes...))
	}
	if f.standby {
		opts = append(opts, watchstream.WithStandby())
	}
	// After a long outage gRPC would wait up to two minutes, and every client with it.
	redial := backoff.DefaultConfig
	redial.MaxDelay = 3 * time.Second
	dial := []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: 20 * time.Second})}
	// gRPC would grow its windows to this size by itself, but at the cost of a ping for nearly every response.
	const window = 16 << 20
	dial = append(dial, grpc.WithStaticStreamWindowSize(window), grpc.WithStaticConnWindowSize(window))
	if upstream != nil {
		dial = append(dial, grpc.WithTransportCredentials(upstream.credentials()))
	}
	return watchstream.NewClient(clientv3.Config{
		Endpoints: f.endpoints, DialOptions: dial, Logger: logger, AutoSyncInterval: f.autoSync,
		MaxCallSendMsgSize: int(f.maxSendBytes), MaxCallRecvMsgSize: int(f.maxRecvBytes),
	}, opts...)
}

func (f *flags) newProxy(cli *clientv3.Client, metrics *servemetrics.Collector) (*serve.Proxy, error) {
	cfg := serve.ProxyConfig{
		AdvertiseURL:  f.advertiseURL,
		Limits:        []serve.Option{serve.WithMaxWatches(f.maxWatches), serve.WithMaxQueued(f.maxQueued), serve.WithWatchMemory(int64(f.watchMemory))},
		ServerOptions: append(f.keepaliveOptions(), grpc.MaxConcurrentStreams(uint32(f.maxStreams)), grpc.Creds(port.Credentials()), metrics.ServerOption()),
	}
	proxy, err := serve.NewProxy(cli, cfg)
	if err != nil { // all else has been checked
		return nil, fmt.Errorf("--advertise-client-url: %w", err)
	}
	return proxy, nil
}

// awaitEtcd returns once a member answers. It need not have a leader.
func (f *flags) awaitEtcd(ctx context.Context, cli *clientv3.Client) error {
	if f.dialTimeout == 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, f.dialTimeout)
	defer cancel()
	if err := ping(ctx, cli); err != nil {
		return fmt.Errorf("cannot connect to %s within --dial-timeout: %w", strings.Join(f.endpoints, ","), err)
	}
	return nil
}

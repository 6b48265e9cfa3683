package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	_ "google.golang.org/grpc/encoding/gzip" // etcd takes compressed requests

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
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

func newLogger() *zap.Logger {
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime = zapcore.RFC3339NanoTimeEncoder
	core := zapcore.NewCore(zapcore.NewJSONEncoder(format), zapcore.Lock(os.Stderr), zap.InfoLevel)
	// A thousand streams break together, and ten lines a second of each kind say enough.
	return zap.New(zapcore.NewSamplerWithOptions(core, time.Second, 10, 1000))
}

// serve runs the proxy until ctx ends.
func (f *flags) serve(ctx context.Context) error {
	logger := newLogger()
	cli, err := f.newClient(logger)
	if err != nil {
		return err
	}
	defer cli.Close() //nolint:errcheck // it reports only that its context has ended
	proxy, err := f.newProxy(cli)
	if err != nil {
		return err
	}
	clients, err := listen("--listen-addr", f.listenAddr, f.certFile != "")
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
	serving := []zap.Field{zap.Stringer("listen-addr", clients.Addr()), zap.Strings("endpoints", f.endpoints)}
	if f.metricsAddr != "" {
		l, err := listen("--metrics-addr", f.metricsAddr, false)
		if err != nil {
			return err
		}
		web := newWebServer(ctx, cli)
		defer web.Close() //nolint:errcheck // the process is ending
		go func() { failed(web.Serve(l)) }()
		serving = append(serving, zap.Stringer("metrics-addr", l.Addr()))
	}
	if err := f.awaitEtcd(ctx, cli); ctx.Err() != nil {
		return outcome(ctx)
	} else if err != nil {
		return terminal.Exit(terminal.NoConnection, err)
	}

	go func() {
		if err := proxy.Serve(clients); err != nil {
			failed(err)
		}
	}()
	logger.Info("serving", serving...)
	<-ctx.Done()
	logger.Info("draining")
	drain, cancel := context.WithTimeout(context.Background(), f.drainTimeout)
	defer cancel()
	proxy.Shutdown(drain)
	return outcome(ctx)
}

func (f *flags) newClient(logger *zap.Logger) (*clientv3.Client, error) {
	tlsConfig, err := f.upstreamTLS()
	if err != nil {
		return nil, err
	}
	opts := []watchstream.Option{watchstream.WithBacklogBudget(f.backlogBudget)}
	if len(f.sharedPrefixes) > 0 {
		opts = append(opts, watchstream.WithSharedPrefix(f.sharedPrefixes...))
	}
	if f.standby {
		opts = append(opts, watchstream.WithStandby())
	}
	// After a long outage gRPC would wait up to two minutes, and every client with it.
	redial := backoff.DefaultConfig
	redial.MaxDelay = 3 * time.Second
	return watchstream.NewClient(clientv3.Config{
		Endpoints: f.endpoints, TLS: tlsConfig, Logger: logger, AutoSyncInterval: f.autoSync,
		MaxCallSendMsgSize: f.maxSendBytes, MaxCallRecvMsgSize: f.maxRecvBytes,
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(grpc.ConnectParams{Backoff: redial, MinConnectTimeout: 20 * time.Second})},
	}, opts...)
}

func (f *flags) newProxy(cli *clientv3.Client) (*serve.Proxy, error) {
	cfg := serve.ProxyConfig{
		AdvertiseURL:  f.advertiseURL,
		Limits:        []serve.Option{serve.WithMaxWatches(f.maxWatches), serve.WithMaxQueued(f.maxQueued), serve.WithWatchMemory(f.watchMemory)},
		ServerOptions: []grpc.ServerOption{grpc.MaxConcurrentStreams(uint32(f.maxStreams))},
	}
	tlsConfig, err := f.serverTLS()
	if err != nil {
		return nil, err
	}
	if tlsConfig != nil {
		cfg.ServerOptions = append(cfg.ServerOptions, grpc.Creds(credentials.NewTLS(tlsConfig)))
	}
	proxy, err := serve.NewProxy(cli, cfg)
	if err != nil { // all else has been checked
		return nil, fmt.Errorf("--advertise-client-url: %w", err)
	}
	return proxy, nil
}

// isOwnEndpoint catches the plain ways to point the proxy at itself.
func (f *flags) isOwnEndpoint(own net.Addr) bool {
	ownHost, ownPort, _ := net.SplitHostPort(own.String())
	return slices.ContainsFunc(f.endpoints, func(endpoint string) bool {
		_, address := terminal.SplitScheme(endpoint)
		host, port, _ := net.SplitHostPort(strings.Replace(address, "localhost:", "127.0.0.1:", 1))
		return port == ownPort && (host == ownHost || net.ParseIP(ownHost).IsUnspecified() && net.ParseIP(host).IsLoopback())
	})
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

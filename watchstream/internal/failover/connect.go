package failover

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
)

// maxReconnectDelay takes the place of gRPC's two minutes. With gRPC's jitter it comes to 3.6 s.
const maxReconnectDelay = 3 * time.Second

// Connect is clientv3.New with our balancer and interceptors. The members are checked until the client
// is closed.
func Connect(cfg clientv3.Config, config Config) (*clientv3.Client, *Client, error) {
	if config.StallTimeout == 0 {
		cli, err := clientv3.New(cfg)
		if err != nil {
			return nil, nil, err
		}
		return cli, ForClient(cli, config), nil
	}
	m := newMonitor(config.StallTimeout)
	m.watchesDefragmentation = true
	calls := &calls{monitor: m}
	cfg.Context, cfg.DialOptions = withCalls(cfg.Context, calls), calls.dialOptions(cfg.DialOptions)
	m.start() // the first login may need it
	cli, err := clientv3.New(cfg)
	if err != nil {
		m.stop()
		return nil, nil, err
	}
	conn := cli.ActiveConnection()
	calls.conn.Store(conn)
	m.logTo(cmp.Or(config.Logger, cli.GetLogger()))
	if m.pool.Load() == nil {
		m.goroutines.Go(func() { // any call introduces the balancer
			ctx := metadata.AppendToOutgoingContext((&placement{calls: calls}).in(m.ctx), CheckKey, "1")
			_, _ = healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{}, oneAttempt()...)
			m.introductionOver.Store(true)
			m.ring()
		})
	}

	c := routerOf(cli, config)
	c.newMonitor = func() *monitor { return newMonitor(config.StallTimeout) } // for a stream that joins after Close
	share(c.key, m)
	go func() {
		defer release(c.key, m)
		awaitClose(context.Background(), conn)
		m.cancel()
	}()
	return cli, c, nil
}

// calls is the interceptors of a client from [Connect].
type calls struct {
	monitor *monitor
	// conn is the client's own connection. The others that it dials have the same interceptors, which
	// leave them alone.
	conn atomic.Pointer[grpc.ClientConn]
	// afterLogin is what etcd's interceptor calls once it has logged in for a stream. It is nil if the
	// client does not log in.
	afterLogin atomic.Pointer[grpc.Streamer]
	budget     budget
	// usual is a moving average of how long calls take, as a time.Duration.
	usual atomic.Int64
}

func (c *calls) dialOptions(callers []grpc.DialOption) []grpc.DialOption {
	reconnect := grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: 20 * time.Second}
	reconnect.Backoff.MaxDelay = maxReconnectDelay
	return slices.Concat([]grpc.DialOption{
		grpc.WithConnectParams(reconnect), // first, so that the caller's take its place
		grpc.WithChainUnaryInterceptor(c.noteLogin),
		grpc.WithChainStreamInterceptor(c.noteStreamer),
	}, callers, []grpc.DialOption{
		grpc.WithDisableServiceConfig(), // etcd's asks for round_robin
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"` + balancerName + `": {}}]}`),
		grpc.WithIdleTimeout(0), // or gRPC would build another balancer
		grpc.WithChainUnaryInterceptor(c.unary),
		grpc.WithChainStreamInterceptor(c.stream),
	})
}

func (c *calls) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	// The login for a stream has that stream's placement, but may go anywhere.
	if cc != c.conn.Load() || (placementOf(ctx) != nil && method != loginMethod) {
		return invoke(ctx, method, req, reply, cc, opts...)
	}
	return c.invoke(ctx, method, req, reply, opts, func(ctx context.Context, reply any, opts []grpc.CallOption) error {
		return invoke(ctx, method, req, reply, cc, opts...)
	})
}

func (c *calls) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if cc != c.conn.Load() || placementOf(ctx) != nil {
		return streamer(ctx, desc, cc, method, opts...)
	}
	open := func(ctx context.Context, opts []grpc.CallOption) (grpc.ClientStream, error) {
		return streamer(ctx, desc, cc, method, opts...)
	}
	switch method {
	case keepAliveMethod:
		return c.keepAlive(ctx, opts, open)
	case rangeStreamMethod:
		return c.rangeStream(ctx, opts, open)
	default:
		return open((&placement{calls: c}).in(ctx), opts)
	}
}

// opener opens a stream, after all interceptors.
type opener func(context.Context, []grpc.CallOption) (grpc.ClientStream, error)

// Package failover keeps a client's calls and watch streams on members that are well. It does the I/O
// for package health, which makes the decisions.
//
// A suspicion may add, but never take away. New calls go elsewhere. A read, a login or a lease renewal
// in flight gets a second attempt, and the first good answer wins. A watch stream is advised to move.
// Every other call is left to end as it would with the stock client.
//
// A pool keeps a connection to each endpoint. For [Connect] those are the client's own, under our gRPC
// balancer. For [ForClient] they are mostly dialled beside the client's, whose balancer cannot be
// steered. A monitor is the goroutine that checks them.
package failover

import (
	"cmp"
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
)

// linger is how long the connections that [ForClient] dials outlast the last stream, so that one short
// watch after another does not cost a handshake each.
const linger = 10 * time.Second

// Config is the part of a Watcher's options that failover follows.
type Config struct {
	// StallTimeout is the option's value. Zero turns failover off.
	StallTimeout time.Duration
	// Logger is told of members that become unwell or recover. If it is nil, the client's is used.
	Logger *zap.Logger
}

// Client is a [route.Router] for one Watcher.
type Client struct {
	key        monitorKey
	newMonitor func() *monitor
	// fallback opens a stream wherever it may land. It is for when the pool has no connection to offer.
	fallback      pb.WatchClient
	streamOptions []grpc.CallOption
	// etcd is nil for [ForWatchClient].
	etcd   *clientv3.Client
	linger time.Duration

	mu sync.Mutex
	// monitor is held from the first Join until there have been no seats for the time of linger.
	monitor *monitor
	seats   int
	idle    *time.Timer
}

var _ route.Router = (*Client)(nil)

// ForClient returns a router with the endpoints, the credentials and the dial options of cli.
func ForClient(cli *clientv3.Client, config Config) *Client {
	c := routerOf(cli, config)
	var dialer *clientcompat.Dialer
	if config.StallTimeout > 0 { // without checks nothing is dialled, and NewDialer can race with auto-sync
		dialer, c.linger = clientcompat.NewDialer(cli), linger
	}
	c.newMonitor = func() *monitor {
		m := newMonitor(config.StallTimeout)
		m.logTo(cmp.Or(config.Logger, cli.GetLogger()))
		if dialer != nil {
			dialBeside(cli, dialer, m)
		}
		return m
	}
	return c
}

func routerOf(cli *clientv3.Client, config Config) *Client {
	return &Client{
		key: monitorKey{conn: cli.ActiveConnection(), timeout: config.StallTimeout}, etcd: cli,
		fallback: pb.NewWatchClient(cli.ActiveConnection()), streamOptions: clientcompat.StreamOf(cli).Options,
	}
}

// ForWatchClient returns a router that can do nothing but open streams on wc, with opts.
func ForWatchClient(wc pb.WatchClient, opts []grpc.CallOption, config Config) *Client {
	c := &Client{fallback: wc, streamOptions: opts, newMonitor: func() *monitor { return newMonitor(config.StallTimeout) }}
	c.key = monitorKey{bare: c, timeout: config.StallTimeout}
	return c
}

// Join implements [route.Router].
func (c *Client) Join(s route.Stream) route.Seat {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.monitor == nil {
		c.monitor = acquire(c.key, c.newMonitor)
	}
	if c.idle != nil {
		c.idle.Stop()
	}
	c.seats++
	return c.monitor.seat(c, s)
}

func (c *Client) leave() {
	if c.linger == 0 {
		defer c.Close()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.seats--
	if c.seats == 0 && c.linger > 0 {
		c.idle = time.AfterFunc(c.linger, c.Close)
	}
}

// Close closes at once what would otherwise linger, and waits for its goroutines. It does nothing while
// a stream is registered.
func (c *Client) Close() {
	if m := c.letGo(); m != nil {
		release(c.key, m)
	}
}

func (c *Client) letGo() (m *monitor) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.seats > 0 {
		return nil
	}
	if c.idle != nil {
		c.idle.Stop()
	}
	m, c.monitor = c.monitor, nil
	return m
}

// Survey returns the condition of each member. It starts no check, so it returns nothing while no
// monitor is running.
func (c *Client) Survey() []health.Condition {
	if m := running(c.key); m != nil {
		return m.view.Load().survey
	}
	return nil
}

// Conn returns the etcd client's connection, or nil if there is no such client.
func (c *Client) Conn() *grpc.ClientConn { return c.key.conn }

// clientClosed reports whether the etcd client has been closed.
func (c *Client) clientClosed() bool { return c.etcd != nil && isClosed(c.etcd.ActiveConnection()) }

// SecondAttempts counts the reads, logins and lease renewals that were also sent to another member.
func (c *Client) SecondAttempts() uint64 {
	if c.etcd != nil {
		if calls, ok := c.etcd.Ctx().Value(callsKey{}).(*calls); ok && calls.conn.Load() == c.etcd.ActiveConnection() {
			return calls.budget.spent.Load()
		}
	}
	return 0
}

// callsKey finds the interceptors of a client from [Connect] in that client's context.
type callsKey struct{}

func withCalls(ctx context.Context, c *calls) context.Context {
	return context.WithValue(cmp.Or(ctx, context.Background()), callsKey{}, c)
}

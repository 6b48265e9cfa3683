package members

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
)

// Connect is clientv3.New with a balancer that avoids unwell members. The members are checked until
// the client is closed. streamOptions gives the call options of a watch stream.
func Connect(cfg clientv3.Config, timing Timing, streamOptions func(*clientv3.Client) []grpc.CallOption) (*clientv3.Client, *Client, error) {
	b := &balanced{known: make(map[health.ID]*connection)}
	if timing.StallTimeout == 0 {
		cli, err := clientv3.New(cfg)
		if err != nil {
			return nil, nil, err
		}
		return cli, ForClient(cli, streamOptions(cli), timing), nil
	}
	cfg.DialOptions = slices.Concat(cfg.DialOptions, []grpc.DialOption{
		grpc.WithDisableServiceConfig(), // etcd's asks for round_robin
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"` + balancerName + `": {}}]}`),
		grpc.WithChainUnaryInterceptor(b.unary),
		grpc.WithChainStreamInterceptor(b.stream),
	})
	cli, err := clientv3.New(cfg)
	if err != nil {
		return nil, nil, err
	}
	conn := cli.ActiveConnection()
	c := &Client{
		key: monitorKey{conn: conn, Timing: timing}, reach: health.AllCalls, streamOptions: streamOptions(cli),
		newNetwork: func(m *monitor) network {
			b.monitor.Store(m)
			b.conn.Store(conn)
			return b
		},
	}
	m := c.acquire()
	go func() {
		defer c.release(m)
		for state := conn.GetState(); state != connectivity.Shutdown; state = conn.GetState() {
			conn.WaitForStateChange(context.Background(), state)
		}
	}()
	return cli, c, nil
}

// balanced is the network of a client that has our balancer.
type balanced struct {
	// conn and monitor are nil until clientv3.New has returned. pool is nil until the balancer has
	// picked a connection for a call.
	conn    atomic.Pointer[grpc.ClientConn]
	monitor atomic.Pointer[monitor]
	pool    atomic.Pointer[pool]

	logins logins
	// known is the connections that health may yet give a verdict on. Only follow uses it.
	known map[health.ID]*connection
}

// meet connects the balancer p to the monitor, unless it already is. It is called for every call,
// because gRPC builds a new balancer after a long idle time.
func (b *balanced) meet(p *pool) {
	if b.pool.Load() != p && b.pool.Swap(p) != p {
		p.attach(b.monitor.Load())
	}
}

func (b *balanced) endpoints() []string {
	if p := b.pool.Load(); p != nil {
		return p.endpoints()
	}
	return nil
}

func (b *balanced) open(ctx context.Context, o opening) (Link, error) {
	var placed atomic.Pointer[health.Conn]
	w := wish{member: o.home, exact: !o.login, placed: func(c health.Conn) { placed.Store(&c) }}
	stream, err := pb.NewWatchClient(b.conn.Load()).Watch(context.WithValue(ctx, wishKey{}, w), o.options...)
	if w.exact && errors.Is(err, errDropped) {
		// The token was known to work only on the connection that has gone, so log in. The next one
		// may lead to a restored cluster, where a request with a newer token would hang.
		o.login = true
		return b.open(ctx, o)
	}
	if err != nil {
		return Link{}, err
	}
	link := Link{Watch_WatchClient: stream}
	if p := peerOf(ctx, stream); p != nil { // asking for the peer also stops gRPC from retrying the stream elsewhere
		link.Addr = connTo(p).Addr
	}
	if c := placed.Load(); c != nil {
		link.Member = c.ID
	}
	return link, nil
}

func (b *balanced) ask(checks []check) {
	for _, c := range checks {
		ctx := context.WithValue(c.monitor.ctx, wishKey{}, wish{member: c.Member, exact: true})
		c.monitor.goroutines.Go(func() { c.answer(c.send(ctx, b.conn.Load())) })
	}
}

func (b *balanced) follow(plan health.Plan) {
	p, m := b.pool.Load(), b.monitor.Load()
	if p == nil {
		if plan.Explore { // any call makes the picker introduce its balancer
			m.goroutines.Go(func() { explorer.send(m.ctx, b.conn.Load()) })
		}
		return
	}
	for _, c := range p.connections() {
		b.known[c.ID] = c
	}
	p.follow(plan)
	for _, verdicts := range []map[health.ID]health.Symptom{plan.Route.Shunned, plan.Drop} {
		for id, symptom := range verdicts {
			// With no symptom the connection is only being drained, and all its calls may finish.
			if c := b.known[id]; c != nil && symptom != health.None {
				c.calls.abandon()
			}
		}
	}
	for id := range plan.Drop {
		delete(b.known, id)
	}
}

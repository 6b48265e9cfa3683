package failover

import (
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
)

var errCannotConnect = errors.New("watchstream: cannot connect")

func isClosed(conn *grpc.ClientConn) bool { return conn.GetState() == connectivity.Shutdown }

// awaitClose returns when conn is closed or ctx ends.
func awaitClose(ctx context.Context, conn *grpc.ClientConn) {
	for state := conn.GetState(); state != connectivity.Shutdown && conn.WaitForStateChange(ctx, state); {
		state = conn.GetState()
	}
}

// dialBeside gives m a pool of connections that are dialled as cli's own are, and that close with cli.
func dialBeside(cli *clientv3.Client, dialer *clientcompat.Dialer, m *monitor) {
	own := cli.ActiveConnection()
	m.goroutines.Go(func() {
		awaitClose(m.ctx, own)
		m.cancel()
	})
	p := &pool{changed: m.ring}
	p.dial = func(s *slot) (hangUp func()) {
		wanted, hangUp := context.WithCancel(m.ctx)
		if s.borrowed = len(p.endpoints) == 1 && len(p.slots) == 1 && lendsConnection(cli); s.borrowed {
			m.goroutines.Go(func() { p.follow(wanted, s, own, clientChannel{own}) })
		} else {
			d := &dialled{pool: p, slot: s, dialer: dialer, open: m.ctx, idle: make(chan struct{})}
			m.goroutines.Go(func() { d.run(wanted) })
		}
		return hangUp
	}
	m.pool.Store(p)
	m.beforeStep = func() {
		if endpoints := cli.Endpoints(); len(endpoints) > 0 {
			p.setEndpoints(endpoints)
		}
	}
}

// lendsConnection reports whether the connection of cli, which has one endpoint, will do for the pool. That
// saves a handshake. And the endpoint may be a load balancer, whose next member may lack a write that the
// caller has just made. But with a password every stream on it would log in, which needs a quorum. And
// while it is failing, its retries are the caller's to time.
func lendsConnection(cli *clientv3.Client) bool {
	return cli.Password == "" && cli.ActiveConnection().GetState() != connectivity.TransientFailure
}

func redialBackoff() backoff.Backoff {
	return backoff.Backoff{First: time.Second, Limit: maxReconnectDelay}
}

// follow keeps conn connected, and tells the pool of its state, until ctx ends.
func (p *pool) follow(ctx context.Context, s *slot, conn *grpc.ClientConn, ch channel) {
	for retry := redialBackoff(); ctx.Err() == nil; {
		switch state := conn.GetState(); state {
		case connectivity.Ready:
			retry.Reset()
			p.setUp(s, func(health.ID) channel { return ch })
			conn.WaitForStateChange(ctx, state)
			p.setDown(s, nil)
		case connectivity.TransientFailure:
			p.setDown(s, errCannotConnect) // which ends ctx if s is borrowed
			// gRPC's own attempts grow to two minutes apart, and we cannot give it dial options.
			waiting, cancel := context.WithTimeout(ctx, retry.Next())
			if !conn.WaitForStateChange(waiting, state) && ctx.Err() == nil {
				conn.ResetConnectBackoff()
			}
			cancel()
		default:
			conn.Connect()
			conn.WaitForStateChange(ctx, state)
		}
	}
}

// dialled is a slot's gRPC connection, and its channel.
type dialled struct {
	pool   *pool
	slot   *slot
	dialer *clientcompat.Dialer
	// open ends when even the connections that have streams are to close.
	open context.Context
	conn *clientcompat.Conn

	mu      sync.Mutex
	streams int
	// Once hungUp is set no stream begins, and idle is closed when the last has ended.
	hungUp bool
	idle   chan struct{}
}

func (d *dialled) run(wanted context.Context) {
	for retry := redialBackoff(); d.conn == nil; {
		var err error
		if d.conn, err = d.dialer.Dial(wanted, d.target()); err != nil {
			d.pool.setDown(d.slot, err)
			retry.Sleep(wanted)
			if wanted.Err() != nil {
				return
			}
		}
	}
	defer d.conn.Close() //nolint:errcheck // it fails only when called twice
	d.pool.follow(wanted, d.slot, d.conn.ClientConn, dialledChannel{dialled: d})
	d.pool.setDown(d.slot, nil)
	d.count(0, true)
	select {
	case <-d.idle:
	case <-d.open.Done():
	}
}

// target is the slot's endpoint, with its address if it has one.
func (d *dialled) target() string {
	if d.slot.addr == "" {
		return d.slot.endpoint
	}
	if scheme, _, ok := strings.Cut(d.slot.endpoint, "://"); ok {
		return scheme + "://" + d.slot.addr
	}
	return d.slot.addr
}

// count adds to the number of streams, and reports whether it did. It refuses a new one after a hang-up.
func (d *dialled) count(streams int, hangUp bool) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.hungUp && streams > 0 {
		return false
	}
	d.streams, d.hungUp = d.streams+streams, d.hungUp || hangUp
	if d.hungUp && d.streams == 0 {
		close(d.idle)
	}
	return true
}

type dialledChannel struct {
	*dialled
	login bool
}

func (c dialledChannel) withLogin() grpc.ClientConnInterface {
	c.login = true
	return c
}

func (c dialledChannel) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	return c.conn.Invoke(ctx, method, req, reply, opts...)
}

// NewStream keeps the connection open until ctx ends.
func (c dialledChannel) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if !c.count(1, false) {
		return nil, errGone
	}
	context.AfterFunc(ctx, func() { c.count(-1, false) })
	return c.conn.Stream(ctx, c.login, desc, method, opts)
}

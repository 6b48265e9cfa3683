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
	m.goroutines.Go(func() {
		awaitClose(m.ctx, cli.ActiveConnection())
		m.cancel()
	})
	p := &pool{changed: m.ring}
	p.dial = func(s *slot) (hangUp func()) {
		d := &dialled{pool: p, slot: s, dialer: dialer, open: m.ctx, idle: make(chan struct{})}
		wanted, hangUp := context.WithCancel(m.ctx)
		m.goroutines.Go(func() { d.run(wanted) })
		return hangUp
	}
	m.pool.Store(p)
	m.beforeStep = func() {
		if endpoints := cli.Endpoints(); len(endpoints) > 0 {
			p.setEndpoints(endpoints)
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
	retry := backoff.Backoff{First: time.Second, Limit: maxReconnectDelay}
	for d.conn == nil {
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
	for wanted.Err() == nil {
		d.followState(wanted, &retry)
	}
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

// followState tells the pool of the connection's state, and waits for that to change.
func (d *dialled) followState(ctx context.Context, retry *backoff.Backoff) {
	switch state := d.conn.GetState(); state {
	case connectivity.Ready:
		retry.Reset()
		d.pool.setUp(d.slot, func(health.ID) channel { return dialledChannel{dialled: d} })
		d.conn.WaitForStateChange(ctx, state)
		d.pool.setDown(d.slot, nil)
	case connectivity.TransientFailure:
		d.pool.setDown(d.slot, errCannotConnect)
		// gRPC's own attempts grow to two minutes apart, and we cannot give it dial options.
		ctx, cancel := context.WithTimeout(ctx, retry.Next())
		defer cancel()
		if !d.conn.WaitForStateChange(ctx, state) {
			d.conn.ResetConnectBackoff()
		}
	default:
		d.conn.Connect()
		d.conn.WaitForStateChange(ctx, state)
	}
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

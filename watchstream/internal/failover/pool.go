package failover

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
)

// pool keeps one connection to each endpoint, and for a while a second if health doubts the first.
type pool struct {
	// dial starts to connect s, and keeps doing so until the function that it returns is called. It
	// reports to setUp and setDown, but not before it has returned. changed follows every change. Both
	// are called with mu held.
	dial    func(s *slot) (hangUp func())
	changed func()

	mu        sync.Mutex
	endpoints []string
	slots     []*slot
	lastID    health.ID
}

// slot is one place in a pool. gRPC reconnects it, so over time it has many connections.
type slot struct {
	endpoint string
	// addr, if set, is the one of the endpoint's addresses to dial.
	addr string
	// borrowed is set if it has the etcd client's own connection, which leads to the endpoint only while
	// there is no other.
	borrowed bool
	// hangUp closes the connection once its calls have finished.
	hangUp func()
	// heard is set by every sign of life, and cleared when health is told.
	heard atomic.Bool

	// up is nil unless it is connected. failure is the error of the last attempt, until one succeeds.
	up      *connection
	failure error
}

// channel sends calls over one connection.
type channel interface {
	// Its streams do not log in.
	grpc.ClientConnInterface
	// withLogin returns a channel whose streams log in first, as those of etcd's client do.
	withLogin() grpc.ClientConnInterface
}

// connection is a slot's connection, from when it is ready until it takes no new calls.
type connection struct {
	health.Conn
	*slot
	channel
	// ctx ends with the connection.
	ctx    context.Context
	cancel context.CancelFunc

	// peer is nil until a check has found the far end.
	peer    atomic.Pointer[peer.Peer]
	doubted atomic.Pointer[time.Time]
	redials atomic.Int64
	// dropped is set if it was given up for a better one to the same endpoint.
	dropped atomic.Bool
	prober  prober
	// loggingIn holds a value while a stream logs in. hasToken is set if the client has logged in since
	// the connection was made.
	loggingIn chan struct{}
	hasToken  atomic.Bool
}

func (p *pool) setEndpoints(endpoints []string) {
	endpoints = slices.Compact(slices.Sorted(slices.Values(endpoints)))
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(endpoints) > 0 && slices.Equal(endpoints, p.endpoints) {
		return
	}
	p.endpoints = endpoints
	p.removeIf(func(s *slot) bool { return s.borrowed || !slices.Contains(endpoints, s.endpoint) })
	for _, i := range rand.Perm(len(endpoints)) { // in random order, or every client's first stream would go to the first
		if len(p.at(endpoints[i])) == 0 {
			p.add(&slot{endpoint: endpoints[i]})
		}
	}
	p.changed()
}

func (p *pool) at(endpoint string) []*slot {
	return slices.DeleteFunc(slices.Clone(p.slots), func(s *slot) bool { return s.endpoint != endpoint })
}

func (p *pool) add(s *slot) {
	p.slots = append(p.slots, s)
	s.hangUp = p.dial(s)
}

func (p *pool) removeIf(match func(*slot) bool) {
	p.slots = slices.DeleteFunc(p.slots, func(s *slot) bool {
		if !match(s) {
			return false
		}
		s.disconnect()
		s.hangUp()
		return true
	})
}

func (s *slot) disconnect() {
	if s.up != nil {
		s.up.cancel()
		s.up = nil
	}
}

// setUp records that s has a new connection, whose channel newChannel makes.
func (p *pool) setUp(s *slot, newChannel func(health.ID) channel) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !slices.Contains(p.slots, s) {
		return
	}
	s.disconnect()
	p.lastID++
	c := &connection{
		Conn: health.Conn{ID: p.lastID, Endpoint: s.endpoint}, slot: s, channel: newChannel(p.lastID), loggingIn: make(chan struct{}, 1),
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	s.up, s.failure = c, nil
	p.changed()
}

// outsider returns a connection that is in no slot, so that what is opened on conn can be audited. It
// counts as new, since gRPC does not say when conn last reconnected.
func (p *pool) outsider(ctx context.Context, conn *grpc.ClientConn) *connection {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lastID++
	c := &connection{Conn: health.Conn{ID: p.lastID}, channel: clientChannel{conn}}
	c.ctx, c.cancel = context.WithCancel(context.Background()) // without the values of ctx, which may hold a token
	context.AfterFunc(ctx, c.cancel)
	return c
}

// clientChannel is an etcd client's own connection, on which every stream logs in.
type clientChannel struct{ *grpc.ClientConn }

func (c clientChannel) withLogin() grpc.ClientConnInterface { return c }

// setDown records that s has lost its connection or, with an error, has failed to make one.
func (p *pool) setDown(s *slot, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !slices.Contains(p.slots, s) {
		return
	}
	s.disconnect()
	if err != nil {
		s.failure = err
	}
	// An endpoint needs only one slot that keeps trying, and that one dials it by its name.
	if alone := len(p.at(s.endpoint)) == 1; !alone || s.addr != "" || (s.borrowed && err != nil) {
		p.removeIf(func(other *slot) bool { return other == s })
		if alone {
			p.add(&slot{endpoint: s.endpoint})
		}
	}
	p.changed()
}

// redial makes another connection to c's endpoint, at addr if that is set. It gives up any earlier try.
func (p *pool) redial(c *connection, addr string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.up == c {
		p.removeIf(func(s *slot) bool { return s.endpoint == c.endpoint && s.up == nil })
		p.add(&slot{endpoint: c.endpoint, addr: addr})
	}
}

// drop closes c once its calls have finished, unless it is the last to its endpoint.
func (p *pool) drop(c *connection) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.at(c.endpoint)) > 1 {
		c.dropped.Store(true)
		p.removeIf(func(s *slot) bool { return s.up == c })
		p.changed()
	}
}

// announce calls changed, for a change that lies outside the pool.
func (p *pool) announce() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.changed()
}

func (p *pool) snapshot() (endpoints []string, up []*connection) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.slots {
		if s.up != nil {
			up = append(up, s.up)
		}
	}
	return p.endpoints, up
}

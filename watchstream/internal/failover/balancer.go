package failover

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
)

const balancerName = "watchstream"

var (
	errNoEndpoints = errors.New("watchstream: the client has no endpoints")
	errGone        = status.Error(codes.Unavailable, "watchstream: the connection takes no new calls")
	errNoOther     = status.Error(codes.Unavailable, "watchstream: no other member is well")
)

func init() { balancer.Register(builder{}) }

type builder struct{}

func (builder) Name() string { return balancerName }

func (builder) Build(cc balancer.ClientConn, opts balancer.BuildOptions) balancer.Balancer {
	b := &poolBalancer{cc: cc, credentials: opts.DialCreds}
	b.pool.dial, b.pool.changed = b.dial, b.publish
	return b
}

// poolBalancer is a gRPC balancer over a pool. It is plain round-robin until a call introduces it to
// its client. That never happens on the connections that Client.Dial makes, so those are left alone.
type poolBalancer struct {
	cc          balancer.ClientConn
	credentials credentials.TransportCredentials
	pool        pool
	calls       atomic.Pointer[calls]
	// addresses has that of each endpoint. It is replaced, never changed.
	addresses atomic.Pointer[map[string]resolver.Address]
}

func (b *poolBalancer) UpdateClientConnState(state balancer.ClientConnState) error {
	addresses := make(map[string]resolver.Address)
	for _, e := range state.ResolverState.Endpoints {
		for _, a := range e.Addresses { // etcd's resolver gives one
			addresses[a.Addr] = a
		}
	}
	b.addresses.Store(&addresses)
	b.pool.setEndpoints(slices.Collect(maps.Keys(addresses)))
	return nil
}

func (b *poolBalancer) ResolverError(error)                                        {} // etcd's resolver has none
func (b *poolBalancer) UpdateSubConnState(balancer.SubConn, balancer.SubConnState) {} // each has a listener
func (b *poolBalancer) ExitIdle()                                                  {} // no slot stays idle
func (b *poolBalancer) Close()                                                     { b.pool.setEndpoints(nil) }

func (b *poolBalancer) dial(s *slot) (hangUp func()) {
	address := (*b.addresses.Load())[s.endpoint]
	if s.addr != "" {
		address.Addr = s.addr // its ServerName stays, for TLS
	}
	var subConn atomic.Pointer[balancer.SubConn]
	listen := func(state balancer.SubConnState) {
		switch sc := *subConn.Load(); state.ConnectivityState {
		case connectivity.Ready:
			b.pool.setUp(s, func(id health.ID) channel { return pinned{balancer: b, subConn: sc, id: id} })
		case connectivity.Idle:
			b.pool.setDown(s, nil)
			sc.Connect()
		case connectivity.TransientFailure:
			b.pool.setDown(s, state.ConnectionError)
		default:
		}
	}
	//nolint:staticcheck // CredsBundle is the only way to see the bytes of a connection that the caller's dialer makes
	sc, err := b.cc.NewSubConn([]resolver.Address{address}, balancer.NewSubConnOptions{
		StateListener: listen, CredsBundle: listening(b.credentials, &s.heard),
	})
	if err != nil { // the client is closing
		return func() {}
	}
	subConn.Store(&sc)
	sc.Connect()
	return sc.Shutdown
}

// publish gives gRPC a picker for the present connections, which also wakes the calls that wait for one.
func (b *poolBalancer) publish() {
	p := &picker{balancer: b, err: errNoEndpoints}
	p.next.Store(rand.Uint32())
	state := connectivity.TransientFailure
	for _, s := range b.pool.slots {
		switch {
		case s.up != nil:
			p.up = append(p.up, s.up)
		case s.failure == nil:
			state, p.err = connectivity.Connecting, balancer.ErrNoSubConnAvailable
		case state == connectivity.TransientFailure:
			p.err = fmt.Errorf("last connection error: %v", s.failure) //nolint:errorlint // a gRPC status would fail calls that are to wait
		}
	}
	if len(p.up) > 0 {
		state, p.err = connectivity.Ready, balancer.ErrNoSubConnAvailable
	}
	b.cc.UpdateState(balancer.State{ConnectivityState: state, Picker: p})
	if c := b.calls.Load(); c != nil {
		c.monitor.ring()
	}
}

// placement is how one attempt at a call is to be routed, and where it went. It travels on the context.
type placement struct {
	calls *calls
	// on, if set, is the only connection that will do. notOn is one that will not.
	on, notOn health.ID
	conn      atomic.Pointer[connection]
}

type placementKey struct{}

func (p *placement) in(ctx context.Context) context.Context {
	return context.WithValue(ctx, placementKey{}, p)
}

// placementOf returns nil for a call that has yet to be given one.
func placementOf(ctx context.Context) *placement {
	p, _ := ctx.Value(placementKey{}).(*placement)
	return p
}

// picker takes turns among the connections that health prefers.
type picker struct {
	balancer *poolBalancer
	up       []*connection
	err      error // for when there is none
	next     atomic.Uint32
}

func (p *picker) Pick(info balancer.PickInfo) (balancer.PickResult, error) {
	allowed := func(*connection) bool { return true }
	place, none := placementOf(info.Ctx), p.err
	if place != nil && place.calls != nil {
		p.balancer.introduce(place.calls)
		preferred := place.calls.monitor.view.Load().Calls
		allowed = func(c *connection) bool { return c.ID != place.notOn && slices.Contains(preferred, c.ID) }
		if place.on != 0 {
			allowed, none = func(c *connection) bool { return c.ID == place.on }, errGone
		} else if place.notOn != 0 {
			none = errNoOther
		}
	}
	var room [8]*connection
	choices := slices.DeleteFunc(append(room[:0], p.up...), func(c *connection) bool { return !allowed(c) })
	if len(choices) == 0 {
		return balancer.PickResult{}, none
	}
	c := choices[p.next.Add(1)%uint32(len(choices))]
	if place != nil {
		place.conn.Store(c)
	}
	to, _ := c.channel.(pinned)
	return balancer.PickResult{SubConn: to.subConn}, nil
}

// introduce gives the pool to the client's monitor, unless that has it.
func (b *poolBalancer) introduce(c *calls) {
	if b.calls.Load() == nil && b.calls.CompareAndSwap(nil, c) {
		c.monitor.pool.Store(&b.pool)
		c.monitor.ring()
	}
}

// pinned is the channel of a connection under the balancer.
type pinned struct {
	balancer *poolBalancer
	subConn  balancer.SubConn
	id       health.ID
	login    bool
}

func (p pinned) withLogin() grpc.ClientConnInterface {
	p.login = true
	return p
}

func (p pinned) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	c := p.balancer.calls.Load()
	return c.conn.Load().Invoke((&placement{calls: c, on: p.id}).in(ctx), method, req, reply, opts...)
}

func (p pinned) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	c := p.balancer.calls.Load()
	return c.newStream((&placement{calls: c, on: p.id}).in(ctx), p.login, desc, method, opts)
}

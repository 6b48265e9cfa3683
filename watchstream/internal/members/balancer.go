package members

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/resolver"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
)

const balancerName = "watchstream"

func init() { balancer.Register(poolBuilder{}) }

type poolBuilder struct{}

func (poolBuilder) Name() string { return balancerName }

func (poolBuilder) Build(cc balancer.ClientConn, _ balancer.BuildOptions) balancer.Balancer {
	return &pool{cc: cc}
}

// pool is a gRPC balancer. It keeps one connection to each endpoint, and for a while a second if
// health doubts the first. It is plain round-robin until a call through our interceptors gives it a
// monitor. That never happens to the connections that Client.Dial makes, so those are left alone.
type pool struct {
	cc      balancer.ClientConn
	monitor atomic.Pointer[monitor]

	// mu is taken before the monitor's.
	mu        sync.Mutex
	addresses []resolver.Address
	slots     []*slot
}

// slot is one SubConn. gRPC reconnects it, so over time it has many connections.
type slot struct {
	balancer.SubConn
	address resolver.Address
	// up is nil unless the slot is connected. failure is the error of the last attempt to connect,
	// until one succeeds.
	up      *connection
	failure error
}

// connection is a slot's connection, from when it is ready until it breaks.
type connection struct {
	health.Conn
	subConn balancer.SubConn
	calls   callSet
}

var connections atomic.Uint64

func (p *pool) UpdateClientConnState(state balancer.ClientConnState) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.addresses = nil
	for _, e := range state.ResolverState.Endpoints {
		if len(e.Addresses) > 0 && !p.lists(e.Addresses[0].Addr) {
			p.addresses = append(p.addresses, e.Addresses[0])
		}
	}
	p.removeIf(func(s *slot) bool { return !p.lists(s.address.Addr) })
	for _, i := range rand.Perm(len(p.addresses)) { // in random order, or every client's first stream would go to the first
		if a := p.addresses[i]; len(p.at(a.Addr)) == 0 {
			p.add(a)
		}
	}
	p.publish()
	return nil
}

func (p *pool) ResolverError(error)                                        {} // etcd's resolver has none
func (p *pool) UpdateSubConnState(balancer.SubConn, balancer.SubConnState) {} // each has a listener
func (p *pool) ExitIdle()                                                  {} // no slot stays idle

func (p *pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.addresses = nil
	p.removeIf(func(*slot) bool { return true })
}

func (p *pool) lists(addr string) bool {
	return slices.ContainsFunc(p.addresses, func(a resolver.Address) bool { return a.Addr == addr })
}

// at returns the slots for an address.
func (p *pool) at(addr string) []*slot {
	return slices.DeleteFunc(slices.Clone(p.slots), func(s *slot) bool { return s.address.Addr != addr })
}

func (p *pool) add(address resolver.Address) {
	s := &slot{address: address}
	var err error
	//nolint:staticcheck // the notice is about giving it more than one address
	s.SubConn, err = p.cc.NewSubConn([]resolver.Address{address}, balancer.NewSubConnOptions{
		StateListener: func(state balancer.SubConnState) { p.changed(s, state) },
	})
	if err == nil { // or else the client is closing
		p.slots = append(p.slots, s)
		s.Connect()
	}
}

// removeIf removes the slots that match. gRPC closes each once its calls have finished.
func (p *pool) removeIf(match func(*slot) bool) (removed bool) {
	for _, s := range slices.Clone(p.slots) {
		if match(s) {
			p.slots = slices.DeleteFunc(p.slots, func(other *slot) bool { return other == s })
			p.down(s)
			s.Shutdown()
			removed = true
		}
	}
	return removed
}

func (p *pool) down(s *slot) {
	if m := p.monitor.Load(); m != nil && s.up != nil {
		m.lost(s.up.ID)
	}
	s.up = nil
}

func (p *pool) changed(s *slot, state balancer.SubConnState) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !slices.Contains(p.slots, s) {
		return
	}
	p.down(s)
	addr := s.address.Addr
	switch to := state.ConnectivityState; {
	case to == connectivity.Ready:
		id := health.ID(strconv.FormatUint(connections.Add(1), 10))
		s.up, s.failure = &connection{Conn: health.Conn{ID: id, Endpoint: addr, Addr: addr}, subConn: s.SubConn}, nil
		p.removeIf(func(other *slot) bool { return other.address.Addr == addr && other.up == nil })
		if m := p.monitor.Load(); m != nil {
			m.connected(s.up.Conn)
		}
	case to == connectivity.Connecting:
	case len(p.at(addr)) > 1:
		p.removeIf(func(other *slot) bool { return other == s })
	case to == connectivity.Idle:
		s.Connect()
	default:
		s.failure = state.ConnectionError
	}
	p.publish()
}

// publish gives gRPC a picker for the present connections.
func (p *pool) publish() {
	pk := &picker{pool: p, err: errNoEndpoints}
	pk.next.Store(rand.Uint32())
	state := connectivity.TransientFailure
	for _, s := range p.slots {
		switch {
		case s.up != nil:
			pk.up = append(pk.up, s.up)
		case s.failure == nil:
			state, pk.err = connectivity.Connecting, balancer.ErrNoSubConnAvailable
		case state == connectivity.TransientFailure:
			pk.err = fmt.Errorf("last connection error: %v", s.failure) //nolint:errorlint // a gRPC status would fail calls that are to wait
		}
	}
	if len(pk.up) > 0 {
		state = connectivity.Ready
	}
	p.cc.UpdateState(balancer.State{ConnectivityState: state, Picker: pk})
}

var errNoEndpoints = errors.New("watchstream: the client has no endpoints")

// attach tells m of the connections that are up, and of every later change.
func (p *pool) attach(m *monitor) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.monitor.Store(m)
	for _, s := range p.slots {
		if s.up != nil {
			m.connected(s.up.Conn)
		}
	}
}

func (p *pool) endpoints() []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	endpoints := make([]string, len(p.addresses))
	for i, a := range p.addresses {
		endpoints[i] = a.Addr
	}
	return endpoints
}

func (p *pool) connections() (up []*connection) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.slots {
		if s.up != nil {
			up = append(up, s.up)
		}
	}
	return up
}

func (p *pool) follow(plan health.Plan) {
	p.mu.Lock()
	defer p.mu.Unlock()
	changed := p.removeIf(func(s *slot) bool {
		if s.up == nil {
			return !plan.Searching && len(p.at(s.address.Addr)) > 1
		}
		_, drop := plan.Drop[s.up.ID]
		return drop
	})
	for _, a := range p.addresses {
		if n := len(p.at(a.Addr)); n == 0 || (n == 1 && a.Addr == plan.Dial) {
			p.add(a)
		}
	}
	if changed {
		p.publish()
	}
}

// picker takes turns among the connections that are up, and that health does not shun.
type picker struct {
	pool *pool
	up   []*connection
	err  error // for when there is none
	next atomic.Uint32
}

func (pk *picker) Pick(info balancer.PickInfo) (balancer.PickResult, error) {
	c, _ := info.Ctx.Value(callKey{}).(*call)
	if c == nil {
		c = new(call)
	} else {
		c.network.meet(pk.pool)
	}
	conn, err := pk.choose(c)
	if err != nil {
		return balancer.PickResult{}, err
	}
	return balancer.PickResult{SubConn: conn.subConn, Done: c.place(conn)}, nil
}

func (pk *picker) choose(c *call) (*connection, error) {
	var shunned map[health.ID]health.Symptom
	if m := pk.pool.monitor.Load(); m != nil {
		shunned = m.route.Load().Shunned
	}
	well := pk.up
	if len(shunned) > 0 {
		well = slices.DeleteFunc(slices.Clone(pk.up), func(conn *connection) bool { return shunned[conn.ID] != health.None })
	}
	if len(well) == 0 || c.wish.exact {
		well = pk.up
	}
	if i := slices.IndexFunc(well, func(conn *connection) bool { return conn.ID == c.wish.member }); i >= 0 {
		return well[i], nil
	}
	switch {
	case c.wish.exact:
		return nil, errDropped
	case len(well) == 0:
		return nil, pk.err
	default:
		return well[pk.next.Add(1)%uint32(len(well))], nil
	}
}

package members

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
)

// network is the connections of one kind of client. Only open and endpoints may be called
// from outside the monitor's goroutine, and only open may block.
type network interface {
	endpoints() []string
	open(context.Context, opening) (Link, error)
	// ask starts the checks.
	ask([]check)
	// follow does the rest of what the plan says about connections.
	follow(health.Plan)
}

// monitor is the goroutine that drives one client's health.
type monitor struct {
	users   int // guarded by monitors
	network network
	route   atomic.Pointer[health.Route]
	// bell has room for one signal, so that ringing never blocks.
	bell chan struct{}

	ctx        context.Context // it carries no caller's values
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	// mu guards what follows. No other lock is taken under it.
	mu     sync.Mutex
	health *health.Health
	seats  map[*health.Stream]*Seat
}

func startMonitor(c *Client) *monitor {
	config := health.Config{
		Reach: c.reach, Timeout: c.key.StallTimeout, Refresh: c.key.CursorRefresh,
		Rand: rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())),
	}
	m := &monitor{bell: make(chan struct{}, 1), health: health.New(config), seats: make(map[*health.Stream]*Seat)}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.route.Store(new(health.Route))
	m.network = c.newNetwork(m)
	m.goroutines.Go(func() { m.run(config.Tick()) })
	return m
}

func (m *monitor) stop() {
	m.cancel()
	m.goroutines.Wait()
}

func (m *monitor) ring() {
	select {
	case m.bell <- struct{}{}:
	default:
	}
}

func (m *monitor) locked(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

// tell calls news under the lock, and wakes the monitor to act on it.
func (m *monitor) tell(news func(*health.Health)) {
	m.locked(func() { news(m.health) })
	m.ring()
}

// connected tells health of a connection, and reports whether it is a new one.
func (m *monitor) connected(c health.Conn) (isNew bool) {
	m.locked(func() { isNew = m.health.Connected(c) })
	if isNew {
		m.ring()
	}
	return isNew
}

func (m *monitor) lost(id health.ID) { m.tell(func(h *health.Health) { h.Lost(id) }) }

func (m *monitor) loggedIn() { m.locked(m.health.LoggedIn) }

func (m *monitor) seat(s *Seat) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.seats[&s.record] = s
	m.health.Add(&s.record)
}

func (m *monitor) unseat(s *Seat) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.seats, &s.record)
	m.health.Remove(&s.record)
}

func (m *monitor) run(tick time.Duration) {
	for ticks := time.Tick(tick); ; {
		select {
		case <-ticks:
			m.step(tick)
		case <-m.bell:
			m.step(0)
		case <-m.ctx.Done():
			return
		}
	}
}

func (m *monitor) step(elapsed time.Duration) {
	var seats []*Seat
	m.locked(func() { seats = slices.Collect(maps.Values(m.seats)) })
	statuses := make([]health.Status, len(seats))
	for i, s := range seats {
		statuses[i] = s.tenant.Status()
	}
	endpoints := m.network.endpoints()

	var plan health.Plan
	m.locked(func() {
		for i, s := range seats {
			s.record.Status = statuses[i]
		}
		plan = m.health.Step(elapsed, endpoints)
	})

	m.route.Store(&plan.Route) // before the orders, since a stream that is told to move reads the route
	m.network.follow(plan)
	checks := make([]check, len(plan.Checks))
	for i, c := range plan.Checks {
		checks[i] = check{Check: c, monitor: m, tenant: m.tenant(c.Stream)}
	}
	m.network.ask(checks)
	for _, o := range plan.Orders {
		if t := m.tenant(o.Stream); t != nil {
			t.Obey(o)
		}
	}
}

// tenant returns nil if the stream is nil or has left.
func (m *monitor) tenant(record *health.Stream) Tenant {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.seats[record]; s != nil {
		return s.tenant
	}
	return nil
}

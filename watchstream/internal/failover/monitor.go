package failover

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
)

// monitor is the goroutine that drives one client's health.
type monitor struct {
	timeout time.Duration // the stall timeout
	users   int           // guarded by monitors
	// pool is nil while there are no connections to choose from.
	pool atomic.Pointer[pool]
	// introductionOver is set once the call that was to bring the pool has ended. An interceptor can refuse it.
	introductionOver atomic.Bool
	// beforeStep, if set, brings the pool up to date. watchesDefragmentation is set if calls are routed too.
	beforeStep             func()
	watchesDefragmentation bool
	reporter               atomic.Pointer[report.Reporter]
	view                   atomic.Pointer[view]
	auditor                auditor
	// bell has room for one signal, so that ringing never blocks.
	bell chan struct{}

	ctx        context.Context // it carries no caller's values
	cancel     context.CancelFunc
	goroutines sync.WaitGroup

	// mu guards what follows, and the attempt of each seat. No other lock is taken under it.
	mu    sync.Mutex
	seats map[*seat]struct{}
	// news is what health is to be told at the next step.
	news []func(*health.Health)
	// nextTurn is when a stream may next probe.
	nextTurn time.Time

	// Only the monitor's goroutine uses these. logged has the endpoints that were reported as unwell.
	health    *health.Health
	logged    map[string]bool
	connected bool
}

// view is the outcome of a step. It never changes.
type view struct {
	health.Route
	conns  []*connection
	survey []health.Condition
	// outdated is closed when there is a newer view.
	outdated chan struct{}
}

// conn returns nil if the connection takes no new calls.
func (v *view) conn(id health.ID) *connection {
	if i := slices.IndexFunc(v.conns, func(c *connection) bool { return c.ID == id && c.ctx.Err() == nil }); i >= 0 {
		return v.conns[i]
	}
	return nil
}

func newMonitor(timeout time.Duration) *monitor {
	m := &monitor{
		timeout: timeout, bell: make(chan struct{}, 1), seats: make(map[*seat]struct{}), logged: make(map[string]bool),
		health: health.New(timeout, rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64()))),
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.view.Store(&view{outdated: make(chan struct{})})
	m.auditor.monitor = m
	return m
}

func (m *monitor) logTo(logger *zap.Logger) { m.reporter.Store(report.New(logger, nil)) }

func (m *monitor) start() {
	if m.timeout > 0 {
		m.goroutines.Go(m.run)
	}
}

func (m *monitor) stop() {
	m.cancel()
	m.goroutines.Wait()
	if r := m.reporter.Load(); r != nil {
		r.Close()
	}
}

// anyConnection asks the pool, which may be a step ahead of the view.
func (m *monitor) anyConnection() bool {
	p := m.pool.Load()
	if p == nil {
		return false
	}
	_, up := p.snapshot()
	return len(up) > 0
}

// ring makes the monitor take a step soon.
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

// tell has the monitor's goroutine pass news to health.
func (m *monitor) tell(news func(*health.Health)) {
	m.locked(func() { m.news = append(m.news, news) })
	m.ring()
}

// doubt gives health a reason to check c. However many calls are overdue, it does so only now and then.
func (m *monitor) doubt(c *connection) {
	now, last := time.Now(), c.doubted.Load()
	if (last == nil || now.Sub(*last) >= m.timeout/16) && c.doubted.CompareAndSwap(last, &now) {
		m.tell(func(h *health.Health) { h.Doubt(c.ID) })
	}
}

func (m *monitor) run() {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for last := time.Now(); ; {
		select {
		case <-timer.C:
		case <-m.bell:
		case <-m.ctx.Done():
			return
		}
		now := time.Now()
		// Time in which this process did not run is not held against any member.
		timer.Reset(m.step(min(now.Sub(last), 2*m.health.Tick())))
		last = now
	}
}

// step returns the time until the next.
func (m *monitor) step(elapsed time.Duration) time.Duration {
	if m.beforeStep != nil {
		m.beforeStep()
	}
	var in health.Input
	v, p := &view{outdated: make(chan struct{})}, m.pool.Load()
	if p != nil {
		in.Endpoints, v.conns = p.snapshot()
	}
	seats := m.allSeats()
	for _, s := range seats {
		in.Streams = append(in.Streams, s.refresh())
	}
	var news []func(*health.Health)
	m.locked(func() { news, m.news = m.news, nil })

	m.health.Advance(elapsed)
	for _, c := range v.conns {
		in.Conns = append(in.Conns, c.Conn)
		if c.heard.Swap(false) {
			m.health.Heard(c.ID)
		}
	}
	for _, tell := range news {
		tell(m.health)
	}
	plan := m.health.Step(in)

	v.Route, v.survey = plan.Route, m.health.Survey()
	m.publish(v) // before the advice, since a stream that is told to move reads the route
	m.follow(plan, v)
	for _, s := range seats {
		s.passAdvice()
	}
	m.auditor.step(seats, v)
	m.connected = m.connected || len(v.conns) > 0
	if m.connected { // until then, the caller's own calls report the failure
		m.logChanges(v.survey)
	}
	return plan.Next
}

func (m *monitor) publish(v *view) {
	old := m.view.Swap(v)
	close(old.outdated)
	if p := m.pool.Load(); p != nil && !slices.Equal(old.Calls, v.Calls) {
		p.announce()
	}
}

func (m *monitor) follow(plan health.Plan, v *view) {
	for _, check := range plan.Checks {
		if c := v.conn(check.Member); c != nil {
			m.goroutines.Go(func() {
				answer := m.check(c, check.Kind)
				m.tell(func(h *health.Health) { h.Answer(check, answer) })
			})
		}
	}
	for _, c := range v.conns {
		if slices.Contains(plan.Drop, c.ID) {
			m.pool.Load().drop(c)
		}
		if slices.Contains(plan.Redial, c.ID) {
			m.goroutines.Go(func() { m.pool.Load().redial(c, m.otherAddress(c)) })
		}
	}
}

// logChanges logs each member once when it becomes unwell, and once when it takes calls again.
func (m *monitor) logChanges(survey []health.Condition) {
	reporter := m.reporter.Load()
	if reporter == nil {
		return
	}
	maps.DeleteFunc(m.logged, func(endpoint string, _ bool) bool {
		return !slices.ContainsFunc(survey, func(c health.Condition) bool { return c.Endpoint == endpoint })
	})
	for _, c := range survey {
		switch {
		case c.Symptom != health.None && !m.logged[c.Endpoint]:
			m.logged[c.Endpoint] = true
			reporter.MemberUnwell(c.Endpoint, c.Symptom.String())
		case c.Symptom == health.None && !c.Avoided && m.logged[c.Endpoint]:
			delete(m.logged, c.Endpoint)
			reporter.MemberRecovered(c.Endpoint)
		}
	}
}

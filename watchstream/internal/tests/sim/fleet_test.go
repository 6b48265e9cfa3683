package sim

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const stallTimeout = 2 * time.Second

// What each kind of request costs a member in CPU time.
const (
	checkCost     = 100 * time.Microsecond
	quorumCost    = 200 * time.Microsecond
	handshakeCost = time.Millisecond
	loginCost     = 60 * time.Millisecond
	// timeSlice is how long Go's scheduler lets one run before the next has its turn.
	timeSlice = 10 * time.Millisecond

	instant = 10 * time.Millisecond // the model's clock moves by this much
	// clientsPerCore gives each member of a fleet of 10,000 eight cores.
	clientsPerCore = 1250
)

// TestLoadFleet runs password clients, each with its own health and one stream, against three
// members with finite CPU. $FLEET sets how many. After each fault all must be served again,
// and the load must fall back to what it was.
func TestLoadFleet(t *testing.T) {
	if testing.Short() {
		t.Skip("too long for -short")
	}
	size := 500
	if env := os.Getenv("FLEET"); env != "" {
		var err error
		size, err = strconv.Atoi(env)
		require.NoError(t, err, "FLEET")
	}
	all := func(f *fleet, set func(*server)) {
		for _, s := range f.servers {
			set(s)
		}
	}
	for _, tc := range []struct {
		name  string
		fault func(*fleet)
		// These are the most that the fault may cause, for each client.
		logins, moves float64
	}{
		{"every connection drops", func(f *fleet) { f.drop(f.servers...) }, 1.1, 0.1},
		{"one member restarts", func(f *fleet) { f.drop(f.servers[0]) }, 0.45, 0.45},
		{"one member is partitioned", func(f *fleet) { f.servers[0].leaderless = true }, 0, 0.4},
		{"one member freezes", func(f *fleet) { f.servers[0].cores = 0 }, 0, 0.4},
		{"quorum is lost", func(f *fleet) {
			for _, s := range f.servers { // they do not find out at the same moment
				all(f, func(s *server) { s.quorumless = true })
				s.leaderless = true
				f.run(400 * time.Millisecond)
			}
		}, 0, 0},
		{"all members pause", func(f *fleet) { all(f, func(s *server) { s.cores = 0 }) }, 0, 0.02},
		{"all members lose 97% of their CPU", func(f *fleet) { all(f, func(s *server) { s.cores *= 0.03 }) }, 0, 0.02},
	} {
		for name, reach := range map[string]health.Reach{"New": health.Streams, "NewClient": health.AllCalls} {
			t.Run(tc.name+"/"+name, func(t *testing.T) {
				f := newFleet(size, reach)
				f.run(2 * time.Second)
				quiet := f.measure(7 * time.Second)
				require.Zero(t, quiet.logins+quiet.moves+quiet.dials)

				began := f.total
				tc.fault(f)
				during := f.measure(15 * time.Second)
				f.heal()
				f.run(20 * time.Second)
				after, total := f.measure(7*time.Second), f.total.minus(began)

				each := func(n int) float64 { return float64(n) / float64(size) }
				t.Logf("for each client: %.2f logins, %.2f moves, %.2f dials; requests/s %.2f before, %.2f during, %.2f after; all served after %v",
					each(total.logins), each(total.moves), each(total.dials),
					each(quiet.requests)/7, each(during.requests)/15, each(after.requests)/7, max(0, f.lastUnserved-9*time.Second))
				require.Zero(t, f.unserved())
				require.LessOrEqual(t, each(total.logins), tc.logins)
				require.LessOrEqual(t, each(total.moves), tc.moves)
				require.LessOrEqual(t, each(during.requests)/15, 1.25*each(quiet.requests)/7)
				require.LessOrEqual(t, each(after.requests)/7, 2.5)
				require.Zero(t, after.logins+after.moves+after.dials)
			})
		}
	}
}

type load struct{ requests, logins, moves, dials int }

func (l load) minus(b load) load {
	return load{l.requests - b.requests, l.logins - b.logins, l.moves - b.moves, l.dials - b.dials}
}

// server is a member. It finishes a request whether or not its client still waits.
type server struct {
	endpoint               string
	cores                  float64
	leaderless, quorumless bool
	queue                  collection.FIFO[job]
	credit                 time.Duration
}

type job struct {
	left time.Duration
	done func()
}

func (s *server) submit(cost time.Duration, done func()) { s.queue.Push(job{cost, done}) }

func (s *server) work() {
	s.credit = min(s.credit, 0) + time.Duration(s.cores*float64(instant))
	for s.credit > 0 && s.queue.Len() > 0 {
		j := s.queue.Pop()
		spent := min(j.left, timeSlice)
		s.credit -= spent
		if j.left -= spent; j.left > 0 {
			s.queue.Push(j)
		} else {
			j.done()
		}
	}
}

type fleet struct {
	rng       *rand.Rand
	reach     health.Reach
	now       time.Duration
	servers   []*server
	endpoints []string
	clients   []*client
	total     load
	// lastUnserved is the last time that some client had no working stream.
	lastUnserved time.Duration
}

func newFleet(size int, reach health.Reach) *fleet {
	f := &fleet{rng: rand.New(rand.NewPCG(1, uint64(reach))), reach: reach}
	for i := range 3 {
		f.servers = append(f.servers, &server{endpoint: fmt.Sprint("member", i)})
		f.endpoints = append(f.endpoints, f.servers[i].endpoint)
	}
	for i := range size {
		c := &client{fleet: f, conns: map[health.ID]*server{}, start: time.Duration(f.rng.Int64N(int64(stallTimeout)))}
		c.health = health.New(health.Config{Reach: reach, Timeout: stallTimeout, Refresh: 5 * time.Second, Rand: f.rng})
		c.health.Add(&c.stream)
		for j, s := range f.servers {
			if id := c.connected(s, false); j == i%3 {
				c.stream.Status = health.Status{Session: 1}
				c.established(id)
			}
		}
		f.clients = append(f.clients, c)
	}
	f.heal()
	return f
}

func (f *fleet) heal() {
	for _, s := range f.servers {
		s.cores, s.leaderless, s.quorumless = float64(len(f.clients))/clientsPerCore, false, false
	}
}

func (f *fleet) run(d time.Duration) {
	tick := f.clients[0].health.Tick()
	turns := int(tick / instant)
	for end := f.now + d; f.now < end; f.now += instant {
		for i := int(f.now/instant) % turns; i < len(f.clients); i += turns {
			if c := f.clients[i]; f.now >= c.start {
				c.step(tick)
			}
		}
		for _, s := range f.servers {
			s.work()
		}
		if f.now%tick == 0 && f.unserved() > 0 {
			f.lastUnserved = f.now
		}
	}
}

func (f *fleet) measure(d time.Duration) load {
	before := f.total
	f.run(d)
	return f.total.minus(before)
}

func (f *fleet) unserved() (n int) {
	for _, c := range f.clients {
		if s := c.conns[c.stream.Member]; c.stream.Dialect == wire.Unknown || s == nil || s.leaderless || s.cores == 0 {
			n++
		}
	}
	return n
}

// drop breaks every connection to the servers. gRPC makes the client's own again at once.
func (f *fleet) drop(servers ...*server) {
	for _, c := range f.clients {
		for _, id := range c.ids() {
			s := c.conns[id]
			if !slices.Contains(servers, s) {
				continue
			}
			delete(c.conns, id)
			c.health.Lost(id)
			s.submit(handshakeCost, func() {
				if id := c.connected(s, false); c.awaits == s {
					c.openOn(id, true)
				}
			})
		}
	}
	for _, c := range f.clients {
		if c.conns[c.stream.Member] == nil {
			c.step(0)
			c.open()
		}
	}
}

// client does for its health what packages members and driver do.
type client struct {
	*fleet
	start  time.Duration
	health *health.Health
	route  health.Route
	stream health.Stream
	conns  map[health.ID]*server
	lastID int
	// awaits is the member whose connection will be back first, while its stream has none.
	awaits   *server
	dialling map[string]bool
}

func (c *client) ids() []health.ID { return slices.Sorted(maps.Keys(c.conns)) }

func (c *client) connected(s *server, spare bool) health.ID {
	c.lastID++
	conn := health.Conn{ID: health.ID(strconv.Itoa(c.lastID)), Addr: s.endpoint}
	if spare || c.reach == health.AllCalls {
		conn.Endpoint = s.endpoint
	}
	c.conns[conn.ID] = s
	c.health.Connected(conn)
	return conn.ID
}

func (c *client) step(elapsed time.Duration) {
	plan := c.health.Step(elapsed, c.endpoints)
	c.route = plan.Route
	for id := range plan.Drop {
		delete(c.conns, id)
	}
	if i := slices.Index(c.endpoints, plan.Dial); i >= 0 && !c.dialling[plan.Dial] {
		c.dial(c.servers[i])
	}
	for _, check := range plan.Checks {
		c.check(check)
	}
	for _, o := range plan.Orders {
		switch o.Action {
		case health.Move:
			c.total.moves++
			c.open()
		case health.Probe, health.Refresh:
			c.probe()
		default:
		}
	}
}

func (c *client) dial(s *server) {
	if c.dialling == nil {
		c.dialling = make(map[string]bool)
	}
	c.dialling[s.endpoint] = true
	c.total.dials++
	s.submit(handshakeCost, func() {
		c.dialling[s.endpoint] = false
		c.connected(s, true)
		c.step(0)
	})
}

func (c *client) check(check health.Check) {
	s, cost, asked := c.conns[check.Member], checkCost, c.now
	if s == nil {
		c.health.Answer(check, health.Answer{Outcome: health.Missed})
		return
	}
	if check.Kind == health.Quorum {
		cost = quorumCost
	}
	c.total.requests++
	s.submit(cost, func() {
		a := health.Answer{Outcome: health.Answered, ClusterID: 1, Revision: 1, Took: c.now - asked + time.Millisecond}
		switch {
		case a.Took > check.Limit || c.conns[check.Member] == nil || (check.Kind == health.Quorum && s.quorumless && !s.leaderless):
			a = health.Answer{Outcome: health.Failed}
		case s.leaderless:
			a = health.Answer{Outcome: health.NoLeader, Took: a.Took}
		}
		c.health.Answer(check, a)
		c.step(0)
	})
}

func (c *client) probe() {
	if s, session := c.conns[c.stream.Member], c.stream.Session; s != nil && !c.stream.Waiting {
		c.total.requests++
		c.stream.Waiting = true
		s.submit(checkCost, func() {
			if c.stream.Session == session {
				c.stream.Waiting = false
				c.stream.Answers++
			}
		})
	}
}

func (c *client) open() {
	c.stream.Status = health.Status{Session: c.stream.Session + 1, History: c.stream.History}
	ids := c.ids()
	switch {
	case c.conns[c.route.Home] != nil:
		c.stream.Member = c.route.Home
		c.openOn(c.route.Home, !c.route.TokenWorks)
	case len(ids) > 0:
		c.openOn(ids[c.rng.IntN(len(ids))], true)
	default:
		c.awaits = c.servers[c.rng.IntN(len(c.servers))]
	}
}

func (c *client) openOn(id health.ID, login bool) {
	cost, session := checkCost, c.stream.Session
	if login {
		cost = loginCost
		c.total.logins++
	}
	c.awaits = nil
	c.conns[id].submit(cost, func() {
		if c.stream.Session == session {
			c.established(id)
		}
	})
}

func (c *client) established(id health.ID) {
	s := &c.stream
	s.Member, s.Open, s.Dialect, s.Head, s.History = id, true, wire.Etcd, 1, health.History{ClusterID: 1, Revision: 1}
}

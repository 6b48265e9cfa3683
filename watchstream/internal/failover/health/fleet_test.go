package health_test

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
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

	// probePeriod is how often an idle stream is probed.
	probePeriod = 5 * time.Second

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
		t.Run(tc.name, func(t *testing.T) {
			f := newFleet(size)
			f.run(4 * time.Second)
			quiet := f.measure(10 * time.Second)
			require.Zero(t, quiet.logins+quiet.moves+quiet.dials)

			began, struck := f.total, f.now
			tc.fault(f)
			during := f.measure(15 * time.Second)
			f.heal()
			f.run(20 * time.Second)
			after, total := f.measure(10*time.Second), f.total.minus(began)

			each := func(n int) float64 { return float64(n) / float64(size) }
			t.Logf("for each client: %.2f logins, %.2f moves, %.2f dials; requests/s %.2f before, %.2f during, %.2f after; all served after %v",
				each(total.logins), each(total.moves), each(total.dials),
				each(quiet.requests)/10, each(during.requests)/15, each(after.requests)/10, max(0, f.lastUnserved-struck))
			require.Zero(t, f.unserved())
			require.LessOrEqual(t, each(total.logins), tc.logins)
			require.LessOrEqual(t, each(total.moves), tc.moves)
			require.LessOrEqual(t, each(quiet.requests)/10, 1.0)
			require.LessOrEqual(t, each(during.requests)/15, 1.25*each(quiet.requests)/10)
			require.LessOrEqual(t, each(after.requests)/10, 1.0)
			require.Zero(t, after.logins+after.moves+after.dials)
		})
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
	now       time.Duration
	servers   []*server
	endpoints []string
	clients   []*client
	total     load
	// lastUnserved is the last time that some client had no working stream.
	lastUnserved time.Duration
}

func newFleet(size int) *fleet {
	f := &fleet{rng: rand.New(rand.NewPCG(1, 2))}
	for i := range 3 {
		f.servers = append(f.servers, &server{endpoint: fmt.Sprint("member", i)})
		f.endpoints = append(f.endpoints, f.servers[i].endpoint)
	}
	for i := range size {
		start := time.Duration(f.rng.Int64N(int64(stallTimeout)))
		c := &client{fleet: f, health: health.New(stallTimeout, f.rng), stepped: start, due: start, nextProbe: start + probePeriod}
		for j, s := range f.servers {
			conn := c.connected(s)
			conn.hasToken = true
			if j == i%3 {
				c.established(conn)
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
	for end := f.now + d; f.now < end; f.now += instant {
		for _, c := range f.clients {
			if f.now >= c.due {
				c.step()
			}
		}
		for _, s := range f.servers {
			s.work()
		}
		if f.now%(25*instant) == 0 && f.unserved() > 0 {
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
		if conn := c.conn(c.stream.Member); !c.stream.Connected || conn == nil || conn.leaderless || conn.cores == 0 {
			n++
		}
	}
	return n
}

// drop breaks every connection to the servers. gRPC makes them again at once.
func (f *fleet) drop(servers ...*server) {
	for _, c := range f.clients {
		c.conns = slices.DeleteFunc(c.conns, func(conn *conn) bool { return slices.Contains(servers, conn.server) })
		for _, i := range f.rng.Perm(len(servers)) {
			servers[i].submit(handshakeCost, func() { c.connected(servers[i]) })
		}
		if c.conn(c.stream.Member) == nil {
			c.reopen()
		}
	}
}

// client does for its health what packages failover and core do.
type client struct {
	*fleet
	health *health.Health
	stream health.Stream
	conns  []*conn
	lastID health.ID
	// stepped is the time of the last step, and due that of the next.
	stepped, due, nextProbe time.Duration
}

type conn struct {
	health.Conn
	*server
	hasToken, dialling bool
}

func (c *client) conn(id health.ID) *conn {
	if i := slices.IndexFunc(c.conns, func(conn *conn) bool { return conn.ID == id }); i >= 0 {
		return c.conns[i]
	}
	return nil
}

func (c *client) connected(s *server) *conn {
	c.lastID++
	made := &conn{Conn: health.Conn{ID: c.lastID, Endpoint: s.endpoint}, server: s}
	c.conns, c.due = append(c.conns, made), max(c.now, c.stepped)
	return made
}

func (c *client) advance() {
	c.health.Advance(c.now - c.stepped)
	c.stepped = c.now
}

func (c *client) step() {
	in := health.Input{Endpoints: c.endpoints, Streams: []*health.Stream{&c.stream}}
	for _, conn := range c.conns {
		in.Conns = append(in.Conns, conn.Conn)
	}
	c.advance()
	plan := c.health.Step(in)
	c.due = c.now + plan.Next

	for _, check := range plan.Checks {
		c.check(check)
	}
	for _, id := range plan.Redial {
		c.redial(c.conn(id))
	}
	c.conns = slices.DeleteFunc(c.conns, func(conn *conn) bool { return slices.Contains(plan.Drop, conn.ID) })
	// A move that only evens out the load is no cost of the fault.
	if advice := c.stream.Advice; advice.Move && advice.Trouble != nil {
		c.total.moves++
		c.reopen()
	}
	if home := c.conn(plan.Route.Home); home != nil && c.stream.Member == 0 {
		c.openOn(home)
	}
	if c.now >= c.nextProbe {
		c.nextProbe = c.now + probePeriod
		c.probe()
	}
}

func (c *client) redial(old *conn) {
	if !old.dialling {
		old.dialling = true
		c.total.dials++
		old.submit(handshakeCost, func() {
			old.dialling = false
			c.connected(old.server)
		})
	}
}

func (c *client) check(check health.Check) {
	conn, cost, asked := c.conn(check.Member), checkCost, c.now
	if check.Kind == health.Quorum {
		cost = quorumCost
	}
	c.total.requests++
	conn.submit(cost, func() {
		a := health.Answer{ClusterID: 1, Revision: 1, Took: c.now - asked + time.Millisecond}
		switch {
		case conn.leaderless:
			a = health.Answer{Refusal: health.Leaderless, Took: a.Took}
		case check.Kind == health.Quorum && conn.quorumless:
			a = health.Answer{Failed: true}
		}
		c.advance()
		c.health.Answer(check, a)
		c.due = c.now
	})
}

func (c *client) probe() {
	if conn, attempt := c.conn(c.stream.Member), c.stream.Number; conn != nil && c.stream.Connected && !c.stream.Waiting {
		c.total.requests++
		c.stream.Waiting = true
		conn.submit(checkCost, func() {
			if c.stream.Number == attempt {
				c.stream.Waiting = false
				c.stream.Answers++
			}
		})
	}
}

func (c *client) reopen() {
	c.stream.Status, c.stream.Attempt, c.due = route.Status{}, health.Attempt{Number: c.stream.Number + 1}, c.now
}

func (c *client) openOn(home *conn) {
	cost, attempt := checkCost, c.stream.Number
	if !home.hasToken {
		cost = loginCost
		c.total.logins++
	}
	c.stream.Member = home.ID
	home.submit(cost, func() {
		if c.stream.Number != attempt {
			return
		}
		for _, conn := range c.conns {
			conn.hasToken = conn.hasToken || cost == loginCost
		}
		c.established(home)
	})
}

func (c *client) established(on *conn) {
	c.stream.Member, c.stream.Open = on.ID, true
	c.stream.Status = route.Status{Connected: true, Server: wire.Capabilities{TrueRevisions: true}, Head: 1}
}

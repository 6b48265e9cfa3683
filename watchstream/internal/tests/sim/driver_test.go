package sim

import (
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
)

// host is the [engine.Host] of one engine.
type host struct {
	*sim
	own *engine.Engine
}

func (s *sim) newEngine() {
	h := &host{sim: s}
	h.own = engine.New(&s.config, h)
	s.engine = h.own
}

func (h *host) Idle() { h.idle = h.idle || h.engine == h.own }

func (s *sim) Start(stream *engine.Stream, apartFrom engine.Driver) engine.Driver {
	s.started++
	d := &driver{sim: s, stream: stream, number: s.started}
	if other, ok := apartFrom.(*driver); ok {
		d.apartFrom = other
		s.reached["standby"]++
	}
	if stream.TokenRefusals() > 0 {
		s.reached["renewal"]++
	}
	d.connect()
	s.drivers = append(s.drivers, d)
	return d
}

// driver does what the real one does, and like it takes requests only when woken.
type driver struct {
	sim       *sim
	stream    *engine.Stream
	number    int
	apartFrom *driver
	conn      *conn
	// tickIn is the time that the engine has asked for, or 0. waited is how much of it has passed.
	tickIn, waited            time.Duration
	awake, connected, stopped bool
}

func (d *driver) Wake()                            { d.awake = true }
func (d *driver) TickIn(after time.Duration)       { d.tickIn = after }
func (d *driver) Turn(time.Duration) time.Duration { return 0 }

func (d *driver) Connected() string {
	d.connected = true
	return memberName(d.conn.member)
}

func (d *driver) Stop(cause error) {
	d.stopped = true
	d.sim.drivers = slices.DeleteFunc(d.sim.drivers, func(other *driver) bool { return other == d })
	d.sim.log.closed(d, cause)
}

func (d *driver) connect() {
	member := d.sim.place(d.apartFrom)
	d.awake = true
	d.conn = &conn{
		sim: d.sim, member: member, server: d.sim.servers[member], token: d.sim.store.token,
		announced: map[int64]bool{}, early: map[int64][]*pb.WatchResponse{}, usedIDs: map[int64]bool{},
	}
	d.sim.log.opened(d)
}

func (d *driver) disconnect() {
	if d.stopped {
		return
	}
	d.stream.Disconnect()
	if !d.stopped {
		d.connect()
	}
}

func (d *driver) fail() {
	d.sim.failed = true
	d.stream.Fail(errFatal)
}

func (d *driver) take() bool {
	if !d.awake || d.stopped {
		return false
	}
	d.awake = false
	for _, r := range d.stream.Take(nil) {
		d.sim.log.sent(d, r)
		if r.Start >= 0 {
			d.sim.requests++
		}
		d.conn.accept(r.Proto())
	}
	return true
}

// tick lets the time pass that the engine has asked for.
func (d *driver) tick() {
	if elapsed := max(d.tickIn, d.waited); d.tickIn > 0 {
		d.tickIn, d.waited = 0, 0
		d.stream.Tick(elapsed)
	}
}

func (d *driver) receive() bool {
	c := d.conn
	if d.stopped || d.stream.Busy() || d.sim.faults[c.member] == deadLink {
		return false
	}
	if len(c.responses) == 0 {
		return d.broke()
	}
	r := c.responses[0]
	c.responses = c.responses[1:]
	if r.Created {
		c.unanswered--
	}
	d.sim.log.received(d, r)
	d.stream.Receive(r)
	return true
}

// broke ends a stream on which the server has met a request that is too large.
func (d *driver) broke() bool {
	if d.conn.oversized == 0 {
		return false
	}
	d.sim.reached["oversized"]++
	found := d.stream.RejectOversized(d.conn.oversized, errOversized)
	if !found {
		d.sim.failf("no create was found for a request of %d bytes", d.conn.oversized)
	}
	d.disconnect()
	return true
}

// turn runs everything that can move without the passing of time, and reports whether anything did.
func (s *sim) turn() (moved bool) {
	for _, d := range slices.Clone(s.drivers) {
		for s.work() || d.take() || d.serve() || d.receive() {
			moved = true
		}
	}
	for s.work() {
		moved = true
	}
	return moved
}

// serve lets the server take one step for the stream.
func (d *driver) serve() bool {
	return !d.stopped && (d.conn.read() || d.conn.sync() || d.conn.send())
}

// work does a slice of the engine's jobs, if it has been woken for any.
func (s *sim) work() bool {
	if !s.working {
		return false
	}
	s.reached["job"]++
	s.working = s.config.Jobs.Work()
	return true
}

// settle runs everything that can move at once, on members that are as up to date as they can be.
func (s *sim) settle() {
	s.applyEverywhere()
	for range maxTurns {
		if !s.turn() {
			return
		}
	}
	s.failf("the engine never came to rest")
}

// pass lets time go by on every stream.
func (s *sim) pass(d time.Duration) {
	const step = 100 * time.Millisecond
	s.settle()
	for ; d > 0; d -= step {
		ticked := false
		for _, dr := range slices.Clone(s.drivers) {
			if dr.waited += step; dr.tickIn > 0 && dr.waited >= dr.tickIn {
				dr.tick()
				ticked = true
			}
		}
		if ticked {
			s.settle()
		}
	}
}

package sim

import (
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
)

func (s *sim) Start(stream *engine.Stream) engine.Driver {
	d := &driver{sim: s, stream: stream}
	d.connect("")
	s.network.health.Add(&d.record)
	s.drivers = append(s.drivers, d)
	if stream.Attempt() > 0 {
		s.reached["renewal"]++
	}
	return d
}

// driver does what the real one does, and like it takes requests only when woken.
type driver struct {
	sim                     *sim
	stream                  *engine.Stream
	conn                    *conn
	record                  health.Stream
	session                 uint64
	awake, ticking, stopped bool
	busy, sending, mustMove bool
}

func (d *driver) Wake()        { d.awake = true }
func (d *driver) Established() {}

func (d *driver) Stop(error) {
	d.stopped = true
	d.sim.network.health.Remove(&d.record)
	d.sim.drivers = slices.DeleteFunc(d.sim.drivers, func(other *driver) bool { return other == d })
}

func (d *driver) connect(home health.ID) {
	member := d.sim.place()
	if home != "" {
		member = memberOf(home)
	}
	d.session++
	d.mustMove = false
	d.awake, d.ticking, d.sending = true, false, true
	d.conn = &conn{
		sim: d.sim, member: member, dialect: d.sim.dialects[member], token: d.sim.store.token,
		announced: map[int64]bool{}, early: map[int64][]*pb.WatchResponse{}, usedIDs: map[int64]bool{},
	}
}

func (d *driver) reconnect() {
	d.move("")
}

func (d *driver) move(to health.ID) {
	d.own(func() {
		d.sending = false
		d.stream.Disconnect()
		d.connect(to)
	})
}

// own runs f as the stream's own goroutine, unless that is in the middle of a pass.
func (d *driver) own(f func()) bool {
	if d.busy {
		return false
	}
	d.busy = true
	f()
	d.busy = false
	return true
}

func (d *driver) fail() {
	d.sim.failed = true
	d.own(func() { d.stream.Fail(errFatal) })
}

func (d *driver) take() bool {
	if !d.awake || !d.sending {
		return false
	}
	d.awake = false
	requests := d.stream.Take(nil)
	for _, r := range requests {
		d.sim.record(func() string { return fmt.Sprintf("to member %d: %+v", d.conn.member, r) })
		d.conn.accept(r.Proto())
	}
	d.awake, d.ticking = d.awake || len(requests) > 0, d.stream.NeedsTick() || d.ticking
	return true
}

func (d *driver) tick() bool {
	if !d.ticking || !d.sending || d.stopped {
		return false
	}
	d.stream.Tick()
	d.awake, d.ticking = true, false
	return true
}

func (d *driver) receive() bool {
	c := d.conn
	if d.mustMove && !d.stopped && !d.busy {
		d.move(d.sim.network.route.Home)
		return true
	}
	if d.stopped || d.busy || d.sim.network.faults[c.member] == deadLink {
		return false
	}
	if len(c.responses) == 0 {
		return d.broke()
	}
	r := c.responses[0]
	c.responses = c.responses[1:]
	d.sim.record(func() string { return fmt.Sprintf("from member %d: %v", c.member, r) })
	if r.Created {
		c.unanswered--
	}
	return d.own(func() { d.stream.Receive(r) })
}

// broke ends a session on which the server has met a request that is too large.
func (d *driver) broke() bool {
	if d.conn.oversized == 0 {
		return false
	}
	d.sim.reached["oversized"]++
	var found bool
	d.sending = false
	d.own(func() { found = d.stream.RejectOversized(d.conn.oversized, errOversized) })
	if !found && !d.stopped {
		d.sim.failf("no watch was found for a request of %d bytes", d.conn.oversized)
	}
	d.reconnect()
	return true
}

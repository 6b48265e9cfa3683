package engine

import (
	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// maxTake is the most creates, and the most cancels, that one Take returns. Creates go first, so
// without a bound they could hold back cancels for ever.
const maxTake = control.Window / 2

// firstID is not 1, so that a server that counts for itself cannot pass for one that echoes.
const firstID = 100

// purpose is what a create request is sent for.
type purpose uint8

const (
	probe       purpose = iota // to be refused, which shows the store's revision. A feed may be waiting for that.
	fromCursor                 // to make a watch with a start revision
	fromPresent                // to make one without
	barrier                    // to check permission without making a watch: see share.go
	passenger                  // not sent: the answer to the create before it is its answer too
)

// create is a create request that awaits its answer.
type create struct {
	feed    *feed
	purpose purpose
	id      int64 // 0 where the server chooses
	mark    control.Mark
	// head and round are connection.head and progress.round when it was sent.
	head  int64
	round uint64
}

// Take appends the next requests to buf. The driver must send them in order, and
// call again until it gets none.
func (s *Stream) Take(buf []wire.Request) []wire.Request {
	if s.over() {
		return buf
	}
	c := &s.conn
	if c.dialect == wire.Unknown {
		if c.inflight.Len() == 0 {
			buf = append(buf, s.sendProbe(nil))
		}
		return buf
	}
	s.bequeath()
	for _, prefix := range c.wanted {
		if s.primaryOf(prefix) == nil {
			s.sendPrefix(&buf, prefix)
		}
	}
	c.wanted = nil
	var host *feed
	for n := 0; n < maxTake && s.mayCreate() && s.queue.NextCreate() != nil; n++ {
		f := s.queue.NextCreate()
		s.dequeue(f)
		if f.sweep != sweeping && s.engine.home(f) != s { // what has been learnt of the store since puts it on another stream
			s.engine.restart(f)
		} else if !s.embark(&buf, f, &host) {
			buf, host = append(buf, s.sendCreate(f)), nil
		}
	}
	for n := 0; n < maxTake && s.queue.CancelReady(); n++ {
		buf = append(buf, wire.Request{Kind: wire.Cancel, ID: s.queue.TakeCancel()})
	}
	if s.wantsProbe() && s.mayCreate() {
		buf = append(buf, s.sendProbe(nil))
	}
	if c.wantProgress {
		c.wantProgress = false
		c.progress.asked++
		buf = append(buf, wire.Request{Kind: wire.Progress})
		s.engine.admitRefills(s == s.engine.catchUp)
	}
	s.engine.flush()
	return buf
}

// sendable reports whether Take has a request to return. A connection's first probe does not count, as
// the driver takes that without being woken.
func (s *Stream) sendable() bool {
	return s.conn.dialect != wire.Unknown && (s.queue.CancelReady() || s.conn.wantProgress || s.conn.bequests > 0 || len(s.conn.wanted) > 0 ||
		(s.mayCreate() && (s.queue.NextCreate() != nil || s.wantsProbe())))
}

func (s *Stream) mayCreate() bool {
	return s.conn.dialect >= wire.OldEtcd || s.conn.inflight.Len() == 0
}

func (s *Stream) wantsProbe() bool { return s.conn.wantAnswer || s.queue.NeedsMark() }

// newID returns an id that the connection has not used, or 0 to let the server choose.
func (s *Stream) newID() int64 {
	if s.conn.dialect < wire.OldEtcd {
		return 0
	}
	s.conn.usedIDs++
	return firstID + s.conn.usedIDs
}

func (s *Stream) sent(c create) {
	c.mark, c.head, c.round = s.queue.Mark(), s.conn.head, s.conn.progress.round
	s.conn.inflight.Push(c)
	s.conn.wantAnswer = false
	if c.feed != nil {
		c.feed.state = creating
		s.conn.creating++
	}
}

func (s *Stream) sendProbe(waiting *feed) wire.Request {
	id := s.newID()
	s.sent(create{feed: waiting, id: id})
	return wire.Probe(id)
}

func (s *Stream) sendCreate(f *feed) wire.Request {
	c := create{feed: f, purpose: s.purposeOf(f)}
	switch p := s.primaryOf(f.spec); {
	case c.purpose == probe:
		return s.sendProbe(f)
	case f.sweep == sweeping:
		c.id = f.id
	case c.purpose == fromPresent && p != nil && f.origin == watched && !f.hasRiders() && s.takesBarriers():
		c.id, c.purpose = p.id, barrier
	default:
		c.id = s.newID()
		if c.purpose == fromPresent && p == nil && s.shares() {
			s.promote(f)
		}
	}
	f.id, f.progressBefore = c.id, s.conn.progress.asked
	s.sent(c)

	r := wire.Request{Kind: wire.Create, ID: c.id, Spec: f.spec}
	r.Spec.Fragment = r.Spec.Fragment || (f.fragments && f.origin >= refill)
	if c.purpose == fromCursor {
		r.Start = s.start(f)
	}
	return r
}

func (s *Stream) purposeOf(f *feed) purpose {
	c := &s.conn
	switch {
	case f.sweep == sweeping:
		return fromCursor
	// A watch that starts above the store's revision silences progress for the whole
	// stream. So a feed that may be up to date asks for the present, and is sent again
	// with its start revision if the answer shows that the store has moved on.
	case f.from == now || (c.dialect == wire.Etcd && f.from >= c.head):
		return fromPresent
	// On a quiet stream, head may be long out of date and hide how much history there is to fetch.
	// Probe first.
	case f.origin == watched && f.from >= 0 && s == s.engine.live && !c.live.Empty() && c.dialect >= wire.OldEtcd && !c.probeLogged:
		return probe
	default:
		return fromCursor
	}
}

// start returns the revision to ask for. At the very revision that etcd has compacted, two losses
// cannot be told from the events. A feed that is open to either starts a revision earlier, and so
// gets a compaction error instead.
func (s *Stream) start(f *feed) int64 {
	// An old etcd skips a delete there.
	maySkipDelete := s.conn.dialect == wire.OldEtcd && f.origin >= displaced
	// Without the puts, a delete that has lost its previous value looks like one that never had any.
	mayLosePrevKV := f.spec.PrevKV && f.spec.FilterPut && f.origin >= refill
	if (maySkipDelete || mayLosePrevKV) && f.from > 0 {
		return f.from
	}
	return f.from + 1
}

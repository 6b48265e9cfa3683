package engine

import (
	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// maxTake is the most creates, and the most cancels, that one Take returns. Creates
// go first, and the bound is what keeps them from doing so for ever.
const maxTake = control.Window / 2

// create is a create request that awaits its answer.
type create struct {
	feed *feed // nil for a probe
	id   int64 // 0 where the server chooses
	mark control.Mark
	// head and round are connection.head and progress.round when it was sent.
	head  int64
	round uint64
	// fromNow is set if it has no start revision, and barrier if it repeats an id.
	fromNow, barrier bool
}

// Take appends the next requests to buf. The driver must send them in order, and
// call again until it gets none.
func (s *Stream) Take(buf []wire.Request) []wire.Request {
	if s.stopped {
		return buf
	}
	c := &s.conn
	if c.dialect == wire.Unknown {
		if c.inflight.Len() == 0 {
			buf = append(buf, s.sendProbe())
		}
		return buf
	}
	s.bequeath()
	for n := 0; n < maxTake && s.mayCreate() && s.queue.NextCreate() != nil; n++ {
		buf = append(buf, s.sendCreate(s.queue.NextCreate()))
	}
	for n := 0; n < maxTake && s.queue.CancelReady(); n++ {
		buf = append(buf, wire.Request{Kind: wire.Cancel, ID: s.queue.TakeCancel()})
	}
	if s.wantsProbe() && s.mayCreate() {
		buf = append(buf, s.sendProbe())
	}
	if c.wantProgress {
		c.wantProgress = false
		c.progress.asked++
		buf = append(buf, wire.Request{Kind: wire.Progress})
	}
	return buf
}

// sendable reports whether Take has anything beyond a connection's first probe,
// which the driver takes unprompted.
func (s *Stream) sendable() bool {
	return s.conn.dialect != wire.Unknown && (s.queue.CancelReady() || s.conn.wantProgress || s.conn.bequests > 0 ||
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
	s.conn.lastID++
	return s.conn.lastID
}

func (s *Stream) sent(c create) {
	c.mark, c.head, c.round = s.queue.Mark(), s.conn.head, s.conn.progress.round
	s.conn.inflight.Push(c)
	s.conn.wantAnswer = false
}

func (s *Stream) sendProbe() wire.Request {
	id := s.newID()
	s.sent(create{id: id})
	return wire.Probe(id)
}

func (s *Stream) sendCreate(f *feed) wire.Request {
	s.dequeue(f)
	f.state, f.progressBefore = creating, s.conn.progress.asked

	// A watch that starts above the store's revision silences progress for the whole
	// stream. So a feed that may be up to date asks for the present, and is sent again
	// with its start revision if the answer shows that the store has moved on.
	etcd := s.conn.dialect == wire.Etcd
	c := create{feed: f, fromNow: f.from == now || (etcd && f.from >= s.conn.head)}

	if c.fromNow && s.shares() {
		if p := s.primaryOf(f); p == nil {
			s.promote(f)
		} else if etcd && f.origin == watched {
			c.id, c.barrier = p.id, true
		}
	}
	if !c.barrier {
		c.id = s.newID()
	}
	f.id = c.id
	s.sent(c)

	r := wire.Request{Kind: wire.Create, ID: c.id, Spec: f.wireSpec()}
	if !c.fromNow {
		r.Start = f.from + 1
	}
	return r
}

// wireSpec is the spec as it is sent. A refill asks for fragments, because what piled
// up during its pause may be more than a message, or the budget, can hold.
func (f *feed) wireSpec() wire.Spec {
	spec := f.spec
	spec.Fragment = spec.Fragment || f.origin >= refill
	return spec
}

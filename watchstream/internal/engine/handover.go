package engine

import (
	"math"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A hand-over moves the subscribers of a live feed to another stream with no gap and no
// risk. The feed gets an heir: a subscriber of the engine's own, which watches the same
// from the present on the other stream, and holds what it is given. Once the old feed
// has reached the revision at which the heir began, the subscribers take its place.
//
// No history is read, so none can have been compacted. If the server refuses the heir,
// the subscribers stay where they are.

// maxHeld is how many batches an heir holds. Past that it begins later.
const maxHeld = 1024

// heir is its own [Sink].
type heir struct {
	sub Subscriber
	// old is the stream of the feed that it is to replace.
	old *Stream
	// held has every batch after the revision start, which is now until the heir is open.
	start int64
	held  collection.FIFO[Batch]
}

func (h *heir) Open(wire.Header) {
	h.start = h.sub.cursor
	h.old.conn.progress.need = due // only progress moves the cursor of a quiet feed
}

func (h *heir) Deliver(b *Batch, from int) bool {
	if h.held.Len() == maxHeld {
		h.start = h.held.Pop().Header.Revision
	}
	h.held.Push(Batch{Header: b.Header, Events: b.Events[from:], Serial: b.Serial})
	return true
}

func (h *heir) Progress(wire.Header) bool { return true }

// End leaves the heir in its place, so that the server is not asked again.
func (h *heir) End(Ending) { h.held = collection.FIFO[Batch]{} }

// HandOver retires the stream, and passes its watches to the one that takes its place.
// That needs a server whose progress can be trusted. It may be called again, to hurry it.
func (s *Stream) HandOver() {
	if s.stopped || s.conn.dialect != wire.Etcd {
		return
	}
	s.engine.retire(s)
	s.conn.bequests = s.conn.byID.Len()
	if s.conn.heirs.Len() > 0 {
		s.conn.progress.need = due
	}
	s.engine.flush()
}

// bequeath gives heirs to the next few feeds that are to get one.
func (s *Stream) bequeath() {
	c, e := &s.conn, s.engine
	if c.bequests == 0 {
		return
	}
	for n := 0; n < maxTake && c.bequests > 0; n, c.bequests = n+1, c.bequests-1 {
		if f := c.live.Rotate(); f != nil && c.heirs.Get(f) == nil {
			h := &heir{old: s, start: now}
			h.sub = Subscriber{sink: h, cursor: now, progressCalls: math.MaxUint64, heir: true}
			c.heirs.Set(f, h)
			e.unsentFeed(f.spec, now).attach(&h.sub)
		}
	}
	e.flush()
}

// disinherit ends the hand-over of f, if there is one.
func (s *Stream) disinherit(f *feed) {
	if h := s.conn.heirs.Get(f); h != nil {
		s.conn.heirs.Delete(f)
		if h.sub.feed != nil {
			s.engine.detach(&h.sub)
		}
	}
}

// inherit completes the hand-over of f, if its heir is ready.
func (s *Stream) inherit(f *feed) {
	h := s.conn.heirs.Get(f)
	if h == nil || h.start == now || f.cursor < h.start {
		return
	}
	next := h.sub.feed
	if next == nil || next.state != live || next.cursor < next.createdAt {
		return
	}
	s.conn.heirs.Delete(f)
	defer s.engine.detach(&h.sub) // last, as it keeps next alive
	for sub := range f.subscribers.All() {
		sub.cursor = sub.position()
		if !h.replay(sub) {
			s.engine.pause(sub)
			continue
		}
		sub.cursor = max(sub.cursor, h.sub.cursor)
		if sub.progressCalls < s.engine.progressCalls {
			next.stream.owe()
		}
		s.engine.move(sub, next)
	}
}

// replay gives sub what the heir has held, and reports whether it took it all.
func (h *heir) replay(sub *Subscriber) bool {
	for b := range h.held.All() {
		if !sub.offer(b) {
			return false
		}
	}
	return true
}

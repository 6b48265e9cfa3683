package engine

import (
	"math"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A hand-over moves the subscribers of a live feed to another stream without a gap. The feed gets an
// heir: a subscriber of the engine's own, which watches the same range on the other stream, from the
// present, and holds the batches that it gets. Once the old feed has reached the revision at which the
// heir began, its subscribers are given what the heir holds, and move to the heir's feed.
//
// No history is read, so none can have been compacted. If the server refuses the heir,
// the subscribers stay where they are.

// An heir holds at most this many batches and bytes. Beyond that it drops the oldest, and its start
// moves up.
const (
	maxHeld      = 1024
	maxHeldBytes = 4 << 20
)

// heir is its own [Sink].
type heir struct {
	sub Subscriber
	// of is the feed that it is to replace, which is live on the stream old.
	of  *feed
	old *Stream
	// held has every batch after the revision start. Until the heir is open, start is the constant now.
	start int64
	held  collection.FIFO[*batch.Batch]
	bytes int64
}

func (h *heir) Open(wire.Header) {
	h.start = h.sub.cursor
	h.old.hurry() // only progress moves the cursor of a quiet feed
}

func (h *heir) Deliver(b *batch.Batch, _ int) bool {
	h.held.Push(b)
	for h.bytes += b.Size(); h.held.Len() > maxHeld || h.bytes > maxHeldBytes; {
		oldest := h.held.Pop()
		h.start, h.bytes = oldest.Header.Revision, h.bytes-oldest.Size()
	}
	return true
}

func (h *heir) Full() bool { return false }

func (h *heir) Progress(wire.Header, uint64) bool { return true }

// End keeps the ended heir on record, so that the server is not asked again for what it refused. An
// heir that only fell behind a compaction is forgotten, and a new one is tried.
func (h *heir) End(e Ending) {
	h.held = collection.FIFO[*batch.Batch]{}
	if e.CompactRevision != 0 {
		h.old.conn.heirs.Delete(h.of)
		h.old.conn.progress.need = due
	}
}

// HandOver retires the stream, and passes its watches to the one that takes its place. Calling it
// again speeds up a hand-over that is under way.
func (s *Stream) HandOver() {
	if !s.over() && s.conn.dialect == wire.Etcd {
		s.engine.retire(s)
		s.leave()
		s.engine.flush()
	}
}

// leave starts the hand-over of a retired stream. If the server's progress cannot be trusted, only an
// event shows how far a feed has got, so each feed gets its heir when its next event comes.
func (s *Stream) leave() {
	s.leaving = true
	if s.conn.dialect == wire.Etcd {
		s.conn.bequests, s.conn.progress.need = s.conn.byID.Len(), due
	}
}

// bequeath gives heirs to the next few feeds of a stream that is leaving.
func (s *Stream) bequeath() {
	c := &s.conn
	for n := 0; n < maxTake && c.bequests > 0; n, c.bequests = n+1, c.bequests-1 {
		if f := c.live.Rotate(); f != nil && f.cursor >= f.createdAt && !f.subscribers.Empty() {
			s.heirOf(f)
		}
	}
}

func (s *Stream) heirOf(f *feed) *heir {
	h := s.conn.heirs.Get(f)
	if h == nil {
		h = &heir{of: f, old: s, start: now}
		h.sub = Subscriber{sink: h, cursor: now, progressCalls: math.MaxUint64, heir: true}
		s.conn.heirs.Set(f, h)
		s.engine.feedFor(f.spec, now).attach(&h.sub)
	}
	return h
}

// disinherit ends the hand-over of f, if there is one.
func (s *Stream) disinherit(f *feed) {
	if h := s.conn.heirs.Get(f); h != nil {
		s.conn.heirs.Delete(f)
		if next := h.sub.feed; next != nil {
			if next = next.carrier(); next.size == 1 && next.state != unsent { // its events may be on their way
				next.sweep = needsSweep
			}
			s.engine.move(&h.sub, nil)
		}
	}
}

// disinheritAll ends every hand-over from the stream. It goes by the feeds, because the table of heirs
// has no fixed order, and a simulation must replay.
func (s *Stream) disinheritAll() {
	if s.conn.heirs.Len() == 0 {
		return
	}
	for f := range paced(s, s.conn.live.All()) {
		s.disinherit(f)
		if f.hasRiders() {
			for rider := range paced(s, f.deck.riders.All()) {
				s.disinherit(rider)
			}
		}
	}
}

// passOn takes the next step in the hand-over of f, which has caught up, and reports false
// if it is to stay where it is.
func (s *Stream) passOn(f *feed) bool {
	e := s.engine
	if s == e.catchUp && e.live == nil && s.conn.heirs.Len() == 0 {
		if s.watches == int(f.size) {
			s.caughtUp()
		}
		return false
	}
	if (s.retired() && !s.leaving) || s.conn.dialect < wire.OldEtcd {
		return false
	}
	return !f.subscribers.Empty() && s.handOver(f)
}

// handOver gives f an heir, and moves its subscribers if the heir is ready. It reports false if the
// heir has ended.
func (s *Stream) handOver(f *feed) bool {
	h := s.heirOf(f)
	if h.sub.feed == nil {
		return false
	}
	for sub := range paced(s, f.subscribers.All()) {
		if !h.ready() {
			break
		}
		h.admit(sub)
	}
	return true
}

// ready reports whether the subscribers of the old feed can take the heir's place.
func (h *heir) ready() bool {
	if h.sub.feed == nil || h.start == now || h.of.carrier().cursor < h.start {
		return false
	}
	next := h.sub.feed.carrier()
	if next == next.stream.delivering { // the heir may not have had that batch yet
		h.old.conn.progress.need = due // to try again
		return false
	}
	return next.state == live && next.cursor >= next.createdAt && !next.stream.over()
}

// admit gives sub what the heir has held, and moves it to the heir's feed.
func (h *heir) admit(sub *Subscriber) {
	e, next := h.old.engine, h.sub.feed
	sub.cursor = sub.position()
	for i := range h.held.Len() {
		if b := h.held.At(i); !sub.offer(b) {
			e.pause(sub, b)
			return
		}
	}
	sub.cursor = max(sub.cursor, h.sub.cursor)
	if sub.progressCalls < e.progressCalls {
		next.carrier().stream.owe()
	}
	e.move(sub, next)
}

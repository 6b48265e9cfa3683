package engine

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// maxRefills is how many refills may be starting at once. A refill is a feed that continues after a
	// pause, and each makes the server read history under its store's lock.
	maxRefills = 64
	// maxDroppedProgress is how many progress requests in a row may go unanswered on the catch-up
	// stream before refills are held back. etcd answers none while a refill catches up, and no quiet
	// feed can leave that stream without an answer. From then on, refills start only just after a
	// request has been sent.
	maxDroppedProgress = 3
	// minFragmentedEvent is the mean size of events from which a refill asks for fragments, to
	// keep within the budget. etcd's time for a fragment is quadratic in its number of events.
	minFragmentedEvent = 1 << 10
)

// pauses keeps track of the subscribers whose sink has refused a batch.
type pauses struct {
	count int
	// ready are paused feeds whose subscriber wants to go on. Some may be gone.
	ready collection.FIFO[*feed]
	// slots counts the refills that have yet to deliver.
	slots int
	// starting is set while it is a job.
	starting bool
}

// pause gives sub, which has refused b, a feed without sources. Its twins go on without it.
func (e *Engine) pause(sub *Subscriber, b *batch.Batch) {
	if sub.position() == now { // the server never said where the watch began
		sub.cursor = b.Events[0].Kv.ModRevision - 1
	}
	sample := b.Events[:min(len(b.Events), 16)]
	e.countPaused(+1)
	e.config.Counters.Pauses++
	e.move(sub, &feed{
		spec: sub.feed.spec, cursor: sub.position(), era: sub.feed.era, state: paused, placement: refill, opened: true,
		largeEvents: wire.Size(sample...) >= len(sample)*minFragmentedEvent,
	})
}

func (e *Engine) countPaused(n int) {
	e.pauses.count += n
	e.config.Counters.Paused += n
}

// Resume says that the sink of sub has room again. If the sink had refused a batch, sub continues from
// its cursor and Resume reports true. If it had refused only a progress notice, another is requested.
func (e *Engine) Resume(sub *Subscriber) (wasPaused bool) {
	f := sub.feed
	if f == nil {
		return false
	}
	wasPaused = f.state == paused
	if wasPaused {
		e.pauses.ready.Push(f)
	} else if e.owes(sub) {
		e.askAgain()
	}
	e.finishCall()
	return wasPaused
}

// admitRefills is startRefills, unless refills have kept the catch-up stream from getting progress.
func (e *Engine) admitRefills() {
	if e.pauses.ready.Len() == 0 {
		return
	}
	if s := e.streamIn(catchUp); s == nil || !s.progressDue() || s.progress.dropped <= maxDroppedProgress {
		e.startRefills()
	}
}

// startRefills has as many of the refills that are ready started as there are slots for.
func (e *Engine) startRefills() {
	if p := &e.pauses; !p.starting && e.canRefill() {
		p.starting = true
		e.schedule(p)
	}
}

// canRefill reports whether the first feed that is ready need not wait for a slot.
func (e *Engine) canRefill() bool {
	p := &e.pauses
	if p.ready.Len() == 0 {
		return false
	}
	f := p.ready.Front()
	return f.state != paused || p.slots < maxRefills || e.unsentTwin(f) != nil
}

// step starts one refill, or lets it join that of a twin.
func (p *pauses) step(e *Engine) (more bool) {
	if p.starting = e.canRefill(); !p.starting {
		return false
	}
	f := p.ready.Pop()
	switch twin := e.unsentTwin(f); {
	case f.state != paused:
	case twin != nil:
		e.move(f.subscribers.Front(), twin)
	default:
		e.countPaused(-1)
		p.slots++
		f.state, f.hasSlot = active, true
		e.begin(f)
	}
	return true
}

// freeSlot stops f counting against maxRefills. It is called when a feed gets its first batch, and when
// it is removed. One of the two happens to every refill, because the batch that was refused is still to come.
func (e *Engine) freeSlot(f *feed) {
	if f.hasSlot {
		f.hasSlot = false
		e.pauses.slots--
	}
}

// WouldPause reports whether r would pause a refill again, and the driver may wait a moment instead.
// It may only if that holds up no live feed and no Watch call. Waiting is worth it because the server
// sends the rest of the catch-up regardless, and after a pause all of that would be fetched again.
func (s *Stream) WouldPause(r *pb.WatchResponse) bool {
	if s.role != catchUp || len(r.GetEvents()) == 0 {
		return false
	}
	src := s.byID.Get(r.WatchId)
	if src == nil || src.state != watching || src.feed.placement != refill || src.feed.subscribers.Empty() {
		return false
	}
	return src.feed.subscribers.Front().sink.Full() && !s.holdsUpOpening()
}

// holdsUpOpening reports whether a Watch call may be waiting for an answer on s. Refills are few, so
// this looks at few creates.
func (s *Stream) holdsUpOpening() bool {
	for n := range s.inflight.Len() {
		c := s.inflight.At(n)
		if len(c.waiting) > 0 || (c.source != nil && c.source.feed != nil && !c.source.feed.opened) {
			return true
		}
	}
	return false
}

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

// pauses holds the subscribers whose sink refused a batch.
type pauses struct {
	parked feedList
	// ready are parked feeds whose subscriber wants to go on. Some may be gone.
	ready collection.FIFO[*feed]
	slots int
	// closed is positive while the parked feeds are being ended. None may resume meanwhile.
	closed int
}

// pause takes sub, which has refused b, off its feed, so that its twins and its stream go on
// without it.
func (e *Engine) pause(sub *Subscriber, b *batch.Batch) {
	if sub.position() == now { // the server never said where the watch began
		sub.cursor = b.Events[0].Kv.ModRevision - 1
	}
	f := &feed{spec: sub.feed.spec, state: parked, cursor: sub.position(), createdAt: never}
	sample := b.Events[:min(len(b.Events), 16)]
	f.fragments = wire.Size(sample...) >= len(sample)*minFragmentedEvent
	e.pauses.parked.Push(f)
	e.config.Counters.Paused++
	e.config.Counters.Pauses++
	e.move(sub, f)
}

func (e *Engine) unpark(f *feed) {
	e.pauses.parked.Remove(f)
	e.config.Counters.Paused--
	f.state = gone
}

// Resume says that the sink of sub has room again. If the sink had refused a batch, sub continues from
// its cursor and Resume reports true. If it had refused only a progress notice, another is requested.
func (e *Engine) Resume(sub *Subscriber) (paused bool) {
	f := sub.feed
	switch {
	case f == nil:
		return false
	case f.state == parked:
		paused = true
		e.pauses.ready.Push(f)
	case f.carrier().state == live && sub.progressCalls < e.progressCalls:
		f.carrier().stream.owe()
	}
	e.flush()
	return paused
}

// admitRefills starts the refills that there is room for. justAsked says that a progress request has
// just been sent, so that no refill can get ahead of it. Refills are always admitted then, which keeps
// them going even if something else is why progress goes unanswered.
func (e *Engine) admitRefills(justAsked bool) {
	p := &e.pauses
	if p.ready.Len() == 0 || p.closed > 0 || (!justAsked && e.catchUp != nil && e.catchUp.starvesProgress()) {
		return
	}
	for p.ready.Len() > 0 && p.slots < maxRefills {
		if f := p.ready.Pop(); f.state == parked {
			e.unpark(f)
			f.origin = newRefill
			p.slots++
			e.restart(f)
		}
	}
}

func (s *Stream) starvesProgress() bool {
	return s.progressDue() && s.conn.progress.pause > maxDroppedProgress
}

// catchingUp reports whether f is a refill that may have history left to deliver.
func (f *feed) catchingUp() bool { return f.origin >= refill && f.cursor < f.createdAt }

// freeSlot stops f counting against maxRefills. It is called when a feed gets its first batch, and
// when it is dropped. One of the two happens to every refill, because the batch that was refused is
// still to come.
func (e *Engine) freeSlot(f *feed) {
	if f.origin == newRefill {
		f.origin = refill
		e.pauses.slots--
	}
}

// WouldPause reports whether r would pause a refill again, and the driver may wait a moment instead.
// It may only if that holds up no live feed and no Watch call. Waiting is worth it because the server
// sends the rest of the catch-up regardless, and after a pause all of that would be fetched again.
func (s *Stream) WouldPause(r *pb.WatchResponse) bool {
	e := s.engine
	if s != e.catchUp || s.conn.creating > e.pauses.slots || len(r.GetEvents()) == 0 {
		return false
	}
	f := s.conn.byID.Get(r.WatchId)
	return f != nil && f.state == live && f.catchingUp() && !f.subscribers.Empty() && f.subscribers.Front().sink.Full()
}

package engine

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// maxRefills is how many feeds may be resuming after a pause at once. Each makes
	// the server read history under its store's lock.
	maxRefills = 64
	// maxDroppedProgress is how many progress requests in a row the catch-up stream may drop
	// before refills are admitted only just after a request. Without an answer,
	// no quiet feed could leave that stream.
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
	// closed is positive while the parked are being ended, and none may go on.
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

// Resume says that the sink of sub can take what it refused. It reports whether that
// was a batch, so that sub was paused and now continues from its cursor.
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

// admitRefills is told if a progress request has just gone out, which no refill can now get
// ahead of. So refills go on even if something else is what keeps progress from being answered.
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

// freeSlot is called with a feed's first batch, and when it is dropped. One of the two
// happens to every refill, because the batch that was refused is still to come.
func (e *Engine) freeSlot(f *feed) {
	if f.origin == newRefill {
		f.origin = refill
		e.pauses.slots--
	}
}

// WouldPause reports whether receiving r now would pause a watch that is catching up after
// a pause, on a stream where a short wait holds up no live feed and no Watch call. The server
// sends the rest of that catch-up regardless, and all of it would be fetched again.
func (s *Stream) WouldPause(r *pb.WatchResponse) bool {
	e := s.engine
	if s != e.catchUp || s.conn.creating > e.pauses.slots || len(r.GetEvents()) == 0 {
		return false
	}
	f := s.conn.byID.Get(r.WatchId)
	return f != nil && f.state == live && f.catchingUp() && !f.subscribers.Empty() && f.subscribers.Front().sink.Full()
}

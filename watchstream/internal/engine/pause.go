package engine

import "github.com/watchstream/etcdwatch/watchstream/internal/collection"

// maxRefills is how many feeds may be resuming after a pause at once. Each makes
// the server read history under its store's lock.
const maxRefills = 64

// pauses holds the subscribers whose sink refused a batch.
type pauses struct {
	parked feedList
	// ready are parked feeds whose subscriber wants to go on. Some may be gone.
	ready collection.FIFO[*feed]
	slots int
}

// pause takes sub off its feed, so that its twins and its stream go on without it.
func (e *Engine) pause(sub *Subscriber) {
	f := &feed{spec: sub.feed.spec, state: parked, cursor: now}
	e.pauses.parked.Push(f)
	e.config.Counters.Paused++
	e.config.Counters.Pauses++
	e.move(sub, f)
}

func (e *Engine) unpark(f *feed) {
	e.pauses.parked.Remove(f)
	e.config.Counters.Paused--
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
	case f.state == live && sub.progressCalls < e.progressCalls:
		f.stream.owe()
	}
	e.flush()
	return paused
}

func (e *Engine) admitRefills() {
	for e.pauses.ready.Len() > 0 && e.pauses.slots < maxRefills {
		if next := e.requeue(e.pauses.ready.Pop()); next != nil {
			e.takeSlot(next)
		}
	}
}

// catchingUp reports whether f is a refill that may have history left to deliver.
func (f *feed) catchingUp() bool {
	return f.origin >= refill && (f.cursor == now || f.cursor < f.createdAt)
}

func (e *Engine) takeSlot(f *feed) {
	if f.origin != newRefill {
		f.origin = newRefill
		e.pauses.slots++
	}
}

// freeSlot is called with a feed's first batch, and when it is dropped. One of the two
// happens to every refill, because the batch that was refused is still to come.
func (e *Engine) freeSlot(f *feed) {
	if f.origin == newRefill {
		f.origin = refill
		e.pauses.slots--
	}
}

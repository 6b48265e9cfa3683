package engine

import "github.com/watchstream/etcdwatch/watchstream/internal/collection"

// maxRefills is how many feeds may be resuming after a pause at once. Each makes
// the server read history under its store's lock.
const maxRefills = 64

// pauses holds the subscribers whose sink refused a batch.
type pauses struct {
	parked feedList
	// ready are parked feeds whose subscriber wants to go on. Some may be gone.
	ready   collection.FIFO[*feed]
	refills int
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

// Resume lets a paused subscriber continue from its cursor, and reports whether it was paused.
func (e *Engine) Resume(sub *Subscriber) bool {
	f := sub.feed
	if f == nil || f.state != parked {
		return false
	}
	e.pauses.ready.Push(f)
	e.flush(nil)
	return true
}

func (e *Engine) admitRefills() {
	for e.pauses.ready.Len() > 0 && e.pauses.refills < maxRefills {
		if next := e.requeue(e.pauses.ready.Pop()); next != nil {
			e.beginRefill(next)
		}
	}
}

func (e *Engine) beginRefill(f *feed) {
	if !f.refill {
		f.refill = true
		e.pauses.refills++
	}
}

// endRefill frees the slot of f. A refused batch is still to come on every refill,
// so each ends, with that batch or with the feed.
func (e *Engine) endRefill(f *feed) {
	if f.refill {
		f.refill = false
		e.pauses.refills--
	}
}

package keyed

import (
	"context"
	"fmt"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// An Item is an event with its key.
type Item[E any] struct {
	Key   string
	Event E
}

// Leftovers are the events that Stop did not see through. Both lists are sorted
// by key, and a key's events are in the order in which they were accepted.
type Leftovers[E any] struct {
	// Running were being handled. Their handlers' context has been cancelled,
	// but Stop did not wait for them, so their outcome is not known.
	Running []Item[E]
	// Pending were never given to a handler, and never will be.
	Pending []Item[E]
}

// Stop refuses new events, ends every window early, and waits until all accepted
// events have been handled or ctx ends. In the second case it returns what was
// left, with an error that wraps ctx's.
//
// Stop may be called again, and from many goroutines: the first context to end
// decides, and all calls return the same leftovers. A handler that calls Stop
// waits for itself until ctx ends.
func (d *Dispatcher[E]) Stop(ctx context.Context) (Leftovers[E], error) {
	d.beginStop()
	select {
	case <-d.finished:
	case <-ctx.Done():
		d.giveUp(ctx.Err())
	}
	return d.left, d.stopErr
}

func (d *Dispatcher[E]) beginStop() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if closed(d.stopping) {
		return
	}
	close(d.stopping)
	for d.blocked.Len() > 0 {
		d.blocked.Remove(d.blocked.Front()).(*offer[E]).answer <- ErrStopped
	}
	for _, l := range d.lanes.Values() {
		d.closeWindow(l)
	}
	d.finishIfDrained()
}

// finishIfDrained relies on Stop having closed the windows: after that, every
// pending event has a worker on its way.
func (d *Dispatcher[E]) finishIfDrained() {
	if d.workers == 0 && closed(d.stopping) && !closed(d.finished) {
		d.finish()
	}
}

func (d *Dispatcher[E]) giveUp(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if closed(d.finished) {
		return
	}
	for _, l := range d.sortedLanes() {
		if l.running {
			d.left.Running = append(d.left.Running, Item[E]{l.key, l.current})
		}
		for l.pending.Len() > 0 {
			d.left.Pending = append(d.left.Pending, Item[E]{l.key, l.pending.Pop()})
		}
		if !l.running {
			d.lanes.Delete(l.key)
		}
	}
	d.ready, d.pending = collection.FIFO[*lane[E]]{}, 0
	if running, pending := len(d.left.Running), len(d.left.Pending); running+pending > 0 {
		d.stopErr = fmt.Errorf("keyed: stopped with %d running and %d pending: %w", running, pending, cause)
	}
	d.finish()
}

func (d *Dispatcher[E]) finish() {
	d.cancelHandlers()
	close(d.finished)
}

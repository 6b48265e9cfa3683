package keyed

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

var errStillFailing = errors.New("the handler is still failing")

// An Item is an event with its key.
type Item[E any] struct {
	Key   string
	Event E
}

// Leftovers are the events that Stop did not see through. Each list is sorted by
// key. A key's events are in the order in which they would have been handled,
// within a list and from one list to the next.
type Leftovers[E any] struct {
	// Running were being handled. Their handlers' context has been cancelled,
	// but Stop did not wait for them, so their outcome is not known.
	Running []Item[E]
	// Retrying had failed, and would have been tried again.
	Retrying []Item[E]
	// Pending were never given to a handler, and never will be.
	Pending []Item[E]
	// Delayed came from SubmitAfter, and had not yet joined their key's queue.
	Delayed []Item[E]
}

// Stop refuses new events, and waits until the accepted ones have been handled
// or ctx ends. It returns the events that are left.
//
// Stop waits for no timer. Windows end at once. An event that waits to be retried
// gets its next attempt at once; a key that fails from then on is left, with its
// later events. Delayed events are left, and are not handled early.
//
// The error is nil if only delayed events, or none, are left. It wraps ctx's
// error if ctx ended first.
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
		o := d.blocked.Remove(d.blocked.Front()).(*offer[E])
		if o.delayed {
			d.left.Delayed = append(d.left.Delayed, o.Item)
		}
		o.answer <- ErrStopped
	}
	for _, l := range d.lanes.Values() {
		for _, e := range d.takeDelayed(l) {
			d.left.Delayed = append(d.left.Delayed, Item[E]{l.key, e.event})
		}
		l.blocked = nil
		d.closeWindow(l)
		d.endBackoff(l)
		d.schedule(l)
	}
	slices.SortStableFunc(d.left.Delayed, func(a, b Item[E]) int { return strings.Compare(a.Key, b.Key) })
	d.stats.Delayed = 0
	d.finishIfDrained()
}

// finishIfDrained relies on Stop having ended every timer: after that, every
// event that can still be handled has a worker on its way.
func (d *Dispatcher[E]) finishIfDrained() {
	if d.workers == 0 && closed(d.stopping) {
		d.finish(errStillFailing)
	}
}

func (d *Dispatcher[E]) giveUp(cause error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.finish(cause)
}

// finish fixes Stop's results, the first time that it is called.
func (d *Dispatcher[E]) finish(cause error) {
	if closed(d.finished) {
		return
	}
	for _, l := range d.sortedLanes() {
		d.collectLeftovers(l)
	}
	d.ready = collection.FIFO[*lane[E]]{}
	d.pending, d.backlog, d.stats.Retrying = 0, 0, 0
	running, retrying, pending := len(d.left.Running), len(d.left.Retrying), len(d.left.Pending)
	switch {
	case retrying > 0:
		d.stopErr = fmt.Errorf("keyed: stopped with %d to be retried, %d running and %d pending: %w", retrying, running, pending, cause)
	case running+pending > 0:
		d.stopErr = fmt.Errorf("keyed: stopped with %d running and %d pending: %w", running, pending, cause)
	}
	d.cancelHandlers()
	close(d.finished)
}

func (d *Dispatcher[E]) collectLeftovers(l *lane[E]) {
	switch l.phase {
	case running:
		d.left.Running = append(d.left.Running, Item[E]{l.key, l.current})
	case retryDue, abandoned:
		d.left.Retrying = append(d.left.Retrying, Item[E]{l.key, l.current})
		l.dropCurrent()
	}
	for l.pending.Len() > 0 {
		d.left.Pending = append(d.left.Pending, Item[E]{l.key, l.pending.Pop()})
	}
	l.backlog = 0
	d.forgetIfEmpty(l)
}

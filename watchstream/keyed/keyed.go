// Package keyed handles each key's events in order, and different keys in
// parallel. Events come from [FromWatch], [FromChanges] or [Dispatcher.Submit].
//
// # Guarantees
//
//   - A key has at most one handler running, and its events are handled in the
//     order in which they were accepted.
//   - An accepted event is handled, or replaced by a later one under
//     [Config.Window], or returned by [Dispatcher.Stop]. It is handled once,
//     unless it fails and [Config.Retry] is set.
//   - A key that waits to be retried holds up no other key.
//   - Keys take turns at a limited number of handlers, one event per turn.
//   - A key with no events costs no goroutine and no memory, and a Dispatcher
//     with none has no goroutine.
//   - The number of pending events is bounded. At the bound, Submit waits.
//   - A handler's error or panic is reported, and affects no other key.
package keyed

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// ErrStopped is returned for an event that is offered after Stop was called.
var ErrStopped = errors.New("keyed: the dispatcher is stopped")

// A Dispatcher runs a handler for events of type E. Its methods are safe for
// concurrent use.
type Dispatcher[E any] struct {
	cfg Config[E]

	handlerCtx     context.Context
	cancelHandlers context.CancelFunc
	stopping       chan struct{} // closed by the first Stop
	finished       chan struct{} // closed when Stop may return

	// mu guards all below, and no handler runs under it. It is an interface so
	// that a test can submit an event at every point where it is released.
	mu      sync.Locker
	lanes   collection.Table[string, *lane[E]]
	ready   collection.FIFO[*lane[E]] // the runnable lanes, in the order of their turns
	pending int                       // queued events that count towards MaxPending
	backlog int                       // queued events that count towards Retry.MaxBacklog instead
	workers int                       // positive whenever ready is not empty
	blocked list.List                 // of *offer[E]; the first has no room
	stats   Stats                     // all but Pending and Blocked, which Stats works out

	// Stop's results, fixed once finished is closed.
	left    Leftovers[E]
	stopErr error
}

// An offer is an event that is on its way into a lane.
type offer[E any] struct {
	Item[E]
	// delayed is set if the event comes from SubmitAfter and is now due.
	delayed bool
	// answer is where Submit waits. It is buffered, and written under mu as the
	// offer leaves blocked.
	answer chan error
}

// New returns a Dispatcher that is ready for events.
func New[E any](cfg Config[E]) (*Dispatcher[E], error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	d := &Dispatcher[E]{
		cfg:      cfg,
		stopping: make(chan struct{}),
		finished: make(chan struct{}),
		mu:       new(sync.Mutex),
	}
	d.handlerCtx, d.cancelHandlers = context.WithCancel(context.Background())
	return d, nil
}

// Submit hands over an event, waiting while MaxPending events are pending.
// Waiting callers are served in order. It returns nil if the event was accepted,
// and otherwise ctx's error or ErrStopped.
//
// A handler that calls Submit can deadlock, since there may be no room until it
// returns. It should use SubmitAfter, or pass a context with a deadline.
func (d *Dispatcher[E]) Submit(ctx context.Context, key string, event E) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	place, err := d.acceptOrQueue(Item[E]{key, event})
	if place == nil {
		return err
	}
	select {
	case err := <-place.Value.(*offer[E]).answer:
		return err
	case <-ctx.Done():
		return d.withdraw(place, ctx.Err())
	}
}

// acceptOrQueue is the part of Submit that does not wait.
func (d *Dispatcher[E]) acceptOrQueue(item Item[E]) (*list.Element, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if closed(d.stopping) {
		return nil, ErrStopped
	}
	return d.offer(item, false), nil
}

// offer accepts an event and returns nil, or else returns its place in blocked.
func (d *Dispatcher[E]) offer(item Item[E], delayed bool) *list.Element {
	// An event that only replaces another needs no room, but it must not pass
	// a blocked offer, which may be an older event of the same key.
	if d.blocked.Len() == 0 && d.accept(item, delayed) {
		return nil
	}
	return d.blocked.PushBack(&offer[E]{item, delayed, make(chan error, 1)})
}

// withdraw takes back an offer, unless it has been answered in the meantime.
func (d *Dispatcher[E]) withdraw(place *list.Element, cause error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	select {
	case err := <-place.Value.(*offer[E]).answer:
		return err
	default:
		d.blocked.Remove(place)
		d.acceptBlocked()
		return cause
	}
}

func (d *Dispatcher[E]) acceptBlocked() {
	for d.blocked.Len() > 0 {
		place := d.blocked.Front()
		o := place.Value.(*offer[E])
		if !d.accept(o.Item, o.delayed) {
			return
		}
		d.blocked.Remove(place)
		o.answer <- nil
	}
}

// accept puts an event in its key's lane and reports whether there was room.
func (d *Dispatcher[E]) accept(item Item[E], delayed bool) bool {
	l := d.lanes.Get(item.Key)
	// A delayed event replaces nothing, as it may be older than what is queued.
	collapse := d.cfg.Window > 0 && !delayed
	if collapse && l != nil && l.pending.Len() > 0 {
		d.replaceDelayed(l)
		*l.pending.Back() = item.Event
		d.stats.Replaced++
		return true
	}
	if d.pending == d.cfg.MaxPending && d.backlogRoom(l) == 0 {
		return false
	}
	if l == nil {
		l = d.newLane(item.Key)
	}
	if delayed {
		l.blocked = nil
		d.stats.Delayed--
	}
	l.pending.Push(item.Event)
	d.pending++
	d.moveToBacklog(l)
	if collapse {
		d.replaceDelayed(l)
		l.window = time.AfterFunc(d.cfg.Window, d.locked(func() { d.closeWindow(l) }))
	}
	d.reviewRetry(l)
	d.schedule(l)
	return true
}

// locked returns a function for a timer, which calls f under mu.
func (d *Dispatcher[E]) locked(f func()) func() {
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		f()
	}
}

func (d *Dispatcher[E]) closeWindow(l *lane[E]) {
	if l.window != nil { // Stop and the timer may both get here.
		l.window.Stop()
		l.window = nil
		d.schedule(l)
	}
}

// schedule puts a lane in the ready queue if it belongs there, and finds it a worker.
func (d *Dispatcher[E]) schedule(l *lane[E]) {
	if d.enqueue(l) {
		d.addWorker()
	}
}

func (d *Dispatcher[E]) enqueue(l *lane[E]) bool {
	if l.queued || !l.runnable() {
		return false
	}
	l.queued = true
	d.ready.Push(l)
	return true
}

func (d *Dispatcher[E]) addWorker() {
	if d.workers < d.cfg.Concurrency {
		d.workers++
		go d.work(nil)
	}
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

package delivery

import (
	"errors"
	"iter"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// ErrClosed ends the taps of a Watcher that is closed.
var ErrClosed = errors.New("watchstream: the Watcher is closed")

// outlet is an [Outlet] of any type, as the hub sees it.
type outlet interface {
	shut(*engine.Ending)
	statuses(now func() time.Duration) iter.Seq[Status]
}

// Tap is one watch of an [Outlet], and the [engine.Sink] of its subscriber. The owner allocates it.
type Tap[T any] struct {
	// State is the owner's.
	State T

	// The rest is guarded by the hub's mutex.
	collection.Links[Tap[T]] // on the outlet's list, until it ends
	subscriber               engine.Subscriber
	outlet                   *Outlet[T]
	refused                  bool
	// These are guarded by the outlet's mutex. answers counts its notices of that kind, and unread has no age.
	answers int32
	unread  Unread
}

// Audience implements [engine.Sink].
func (t *Tap[T]) Audience() *engine.Audience { return &t.outlet.audience }

// Open implements [engine.Sink].
func (t *Tap[T]) Open(h wire.Header) {
	t.outlet.put(Notice[T]{Tap: t, Kind: Opened, Batch: t.outlet.headed(h)})
}

// Deliver implements [engine.Sink].
func (t *Tap[T]) Deliver(b *batch.Batch, from int) bool {
	return t.offer(Notice[T]{Tap: t, Kind: Events, Batch: b, From: from})
}

// Full implements [engine.Sink].
func (t *Tap[T]) Full() bool {
	t.outlet.mu.Lock()
	defer t.outlet.mu.Unlock()
	return t.outlet.full(false)
}

// Progress implements [engine.Sink]. What another outlet has asked for is dropped here.
func (t *Tap[T]) Progress(h wire.Header, answers uint64) bool {
	switch o := t.outlet; {
	case answers == 0:
		return t.offer(Notice[T]{Tap: t, Kind: Periodic, Batch: o.headed(h)})
	case o.question != 0 && answers >= o.call && o.admitsAnswer(t, h.Revision):
		return o.put(Notice[T]{Tap: t, Kind: Answer, Batch: o.headed(h), Question: o.question})
	default:
		return true
	}
}

// Checkpoint implements [engine.Sink]. A watch with unread events has no need of one.
func (t *Tap[T]) Checkpoint(h wire.Header) {
	if t.outlet.unreadOf(t, 0).Events == 0 && !t.Full() {
		t.Progress(h, 0)
	}
}

// End implements [engine.Sink].
func (t *Tap[T]) End(e engine.Ending) {
	t.outlet.forget(t)
	t.outlet.put(Notice[T]{Tap: t, Kind: Finished, Ending: &e})
}

// headed returns a batch with that header and no events.
func (o *Outlet[T]) headed(h wire.Header) *batch.Batch {
	if o.headerOnly == nil || o.headerOnly.Header != h {
		o.headerOnly = &batch.Batch{Header: h}
	}
	return o.headerOnly
}

func (t *Tap[T]) offer(n Notice[T]) bool {
	o := t.outlet
	taken := o.put(n)
	if !taken && !t.refused {
		if t.refused, o.refused = true, append(o.refused, t); len(o.refused) == 1 {
			t.report(report.Paused)
		}
	}
	return taken
}

// resume has a tap that was refused go on. Only the first of an outlet is reported, as it was when it paused.
func (t *Tap[T]) resume(first bool) {
	t.refused = false
	if !t.Linked() {
		return
	}
	if first {
		t.report(report.Resumed)
	}
	t.outlet.engine.Resume(&t.subscriber)
}

func (t *Tap[T]) report(state report.State) {
	t.outlet.source.Hub.reporter.Report(report.Change{State: state, Key: t.subscriber.Key()})
}

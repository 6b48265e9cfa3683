package delivery

import (
	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Tap is one watch of an [Outlet], and the [engine.Sink] of its subscriber. The owner allocates it.
type Tap[T any] struct {
	// State is the owner's.
	State T

	collection.Links[Tap[T]] // on the outlet's list, until it ends
	subscriber               engine.Subscriber
	outlet                   *Outlet[T]
	refused                  bool
	// These count what is in its notices that have not been released.
	answers      int32
	unreadEvents int
	unreadBytes  int64
}

// Notice is one call of the engine on a [Tap].
type Notice[T any] struct {
	Label[T]
	Reference
}

// Label says whom a [Notice] is for, and what it means.
type Label[T any] struct {
	Tap  *Tap[T]
	Kind Kind
	// Question is the one that an Answer is to, and Ending is why a tap has Finished.
	Question uint64
	Ending   *engine.Ending
}

// Kind is the kind of a [Notice].
type Kind uint8

// A tap's first notice is Opened or Finished, and nothing follows Finished.
const (
	Opened Kind = iota
	Events
	Periodic // the progress that WithProgressNotify asks for
	Answer   // the progress that [Outlet.Ask] asks for
	Finished
)

// Audience implements [engine.Sink].
func (t *Tap[T]) Audience() *engine.Audience { return &t.outlet.audience }

// Open implements [engine.Sink].
func (t *Tap[T]) Open(h wire.Header) { t.outlet.pushHeader(Label[T]{Tap: t, Kind: Opened}, h) }

// Deliver implements [engine.Sink].
func (t *Tap[T]) Deliver(b *batch.Batch, from int) (taken int) {
	o := t.outlet
	r := fit(b, from, min(o.shareLeft(), o.queue.hub.budget.left()))
	// Twins get the same batch one after another. It takes no more room for that, even if the
	// owner has taken the earlier notices meanwhile.
	r.repeat = r.Batch == o.latest
	if r.repeat || !o.full() {
		if !r.repeat {
			o.latest = r.Batch
			r.Batch.Outlets.Add(1)
		}
		o.push(Label[T]{Tap: t, Kind: Events}, r)
		taken = r.events()
	}
	if from+taken < len(b.Events) {
		o.refuse(t)
	}
	return taken
}

// Full implements [engine.Sink].
func (t *Tap[T]) Full() bool { return t.outlet.full() }

// Progress implements [engine.Sink].
func (t *Tap[T]) Progress(h wire.Header, answers uint64) bool {
	switch o := t.outlet; {
	case answers > 0:
		t.answer(h, answers)
	case o.full():
		o.refuse(t)
		return false
	default:
		o.pushHeader(Label[T]{Tap: t, Kind: Periodic}, h)
	}
	return true
}

// answer queues an Answer, if the owner has a use for it. Answers are of use only if all taps have the
// same, so the budget cannot refuse some. They are bounded instead to one for each tap, all at one
// revision.
func (t *Tap[T]) answer(h wire.Header, call uint64) {
	o := t.outlet
	if o.question == 0 || call < o.call || t.answers > 0 || (o.answers > 0 && h.Revision != o.answeredAt) {
		return
	}
	o.answeredAt = h.Revision
	o.pushHeader(Label[T]{Tap: t, Kind: Answer, Question: o.question}, h)
}

// Checkpoint implements [engine.Sink]. A watch with unread events has no need of one.
func (t *Tap[T]) Checkpoint(h wire.Header) {
	if t.unreadEvents == 0 && !t.Full() {
		t.outlet.pushHeader(Label[T]{Tap: t, Kind: Periodic}, h)
	}
}

// End implements [engine.Sink].
func (t *Tap[T]) End(e engine.Ending) {
	t.outlet.forget(t)
	t.outlet.queue.hub.endings.add(e, t.outlet.client.Name)
	t.outlet.pushHeader(Label[T]{Tap: t, Kind: Finished, Ending: &e}, e.Header)
}

func (t *Tap[T]) report(state report.State) {
	t.outlet.queue.hub.reporter.Report(report.Change{State: state, Key: t.subscriber.Key()})
}

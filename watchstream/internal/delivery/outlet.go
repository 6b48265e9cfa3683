package delivery

import (
	"context"
	"reflect"
	"slices"
	"sync"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// outletShare is the part of the budget that one outlet may take, as a divisor. So a client that
// never reads leaves the others room for their bursts.
const outletShare = 8

// Source is what an [Outlet] needs of a Watcher.
type Source struct {
	Hub     *Hub
	Engines Engines
	// Broken is why no watch can work, or nil. MaxSend is the size of the largest request.
	Broken  error
	MaxSend int
}

// Outlet is the way out for watches whose consumer is a remote client. They have no channels and
// get no copies: all that the engine has for them waits in one queue, in order, within the budget.
//
// T is what the owner keeps for each watch. Take and Release are for one goroutine.
type Outlet[T any] struct {
	source Source
	ctx    context.Context
	group  string
	wake   func()

	// Guarded by the hub's mutex.
	taps   collection.WalkList[Tap[T], *Tap[T]]
	entry  entry          // on the register while there are taps
	engine *engine.Engine // that of all taps that have not ended
	closed bool
	// refused has the taps that are to go on once the queue has drained.
	refused []*Tap[T]
	// question is the owner's number for the progress that it waits for, or 0.
	// call is the engine's number for the same.
	question, call uint64
	audience       engine.Audience
	headerOnly     *batch.Batch // the latest without events, which taps share

	// mu guards what follows. It may be taken under the hub's mutex.
	mu      sync.Mutex
	queue   collection.FIFO[Notice[T]]
	account account
	// overflowed is set from the first refusal until the queue has drained.
	overflowed bool
	// latest is the last batch of events that was queued, until the queue has drained.
	latest *batch.Batch
	// events counts those in all notices. If there are any, oldest is the first notice of events
	// that the owner last took, or that has come since.
	events int
	oldest Notice[T]
	// answers counts the notices of that kind, which are all at the revision answeredAt.
	answers    int
	answeredAt int64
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

// Notice is one call of the engine on a [Tap].
type Notice[T any] struct {
	Tap *Tap[T]
	// Batch has the header, unless the kind is Finished. Of its events, those before From are left out.
	Batch  *batch.Batch
	Ending *engine.Ending
	// Question is the one that an Answer is to.
	Question uint64
	From     int
	Kind     Kind
	// holds is set if Batch is counted for this notice. Of several in a row, it is the last.
	holds bool
}

// A queue is on average half empty, hence twice the size.
var noticeSize = 2 * int64(reflect.TypeFor[Notice[struct{}]]().Size())

// NewOutlet returns an outlet for watches with the outgoing metadata of ctx, whose key is group.
// wake is called whenever there is more to take, and must not block.
func NewOutlet[T any](ctx context.Context, source Source, group string, wake func()) *Outlet[T] {
	// A group of its own kind keeps the progress that remote clients ask for from the Watcher's callers.
	o := &Outlet[T]{source: source, ctx: ctx, group: "outlet" + group, wake: wake, account: account{budget: &source.Hub.budget}}
	o.entry.holder = o
	return o
}

// Open starts t, and does not wait for the server. It reports false if the outlet or the Watcher is closed.
func (o *Outlet[T]) Open(t *Tap[T], spec wire.Spec, revision int64) bool {
	h := o.source.Hub
	h.Lock()
	defer h.Unlock()
	if o.closed || h.closed {
		return false
	}
	if o.taps.Empty() {
		h.outlets.Set(o, o)
		h.register.add(&o.entry)
	}
	o.taps.Push(t)
	if e := o.source.Engines(o.ctx, o.group); e != o.engine {
		o.engine, o.question = e, 0
	}
	t.outlet = o
	o.engine.Subscribe(&t.subscriber, t, spec, revision)
	if o.question != 0 {
		o.engine.RequestProgress(&o.audience)
	}
	return true
}

// Cancel ends t with no further notice, though some may be in the queue. It may have ended already.
func (o *Outlet[T]) Cancel(t *Tap[T]) {
	o.source.Hub.Lock()
	defer o.source.Hub.Unlock()
	o.cancel(t)
}

func (o *Outlet[T]) cancel(t *Tap[T]) {
	if t.Linked() {
		o.forget(t)
		o.engine.Cancel(&t.subscriber)
	}
}

func (o *Outlet[T]) forget(t *Tap[T]) {
	if o.taps.Remove(t); o.taps.Empty() {
		o.source.Hub.outlets.Delete(o)
		o.source.Hub.register.remove(&o.entry)
	}
}

// Ask has every tap given an [Answer] that is no older than the first call with that question.
// They get later ones too, until it is called with 0. Some are left out while earlier ones
// have not been released, so the owner must ask again until it has what it needs.
func (o *Outlet[T]) Ask(question uint64) {
	o.source.Hub.Lock()
	defer o.source.Hub.Unlock()
	if question == 0 || o.taps.Empty() {
		o.question = 0
	} else if call := o.engine.RequestProgress(&o.audience); question != o.question {
		o.question, o.call = question, call
	}
}

// Take appends notices to buf until that is at its capacity. Each counts until it is released.
func (o *Outlet[T]) Take(buf []Notice[T]) []Notice[T] {
	o.mu.Lock()
	defer o.mu.Unlock()
	for o.queue.Len() > 0 && len(buf) < cap(buf) {
		buf = append(buf, o.queue.Pop())
	}
	if i := slices.IndexFunc(buf, func(n Notice[T]) bool { return n.Kind == Events }); i >= 0 {
		o.oldest = buf[i]
	}
	return buf
}

// Waiting reports whether there is anything to take.
func (o *Outlet[T]) Waiting() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.queue.Len() > 0
}

// Keep returns a copy of n that counts until it is released in its turn.
func (o *Outlet[T]) Keep(n Notice[T]) Notice[T] {
	o.mu.Lock()
	defer o.mu.Unlock()
	n.holds = n.Kind == Events
	o.charge(n)
	return n
}

// Release says that notices have been sent, or never will be.
func (o *Outlet[T]) Release(notices []Notice[T]) {
	if o.refund(notices) {
		o.resume()
	}
}

func (o *Outlet[T]) charge(n Notice[T]) {
	if o.account.bytes == 0 {
		o.account.budget.backlogs.Add(1)
	}
	if o.account.own(noticeSize); n.holds {
		o.account.hold(n.Batch)
	}
	o.count(n, +1)
}

// refund reports whether there are taps to be resumed.
func (o *Outlet[T]) refund(notices []Notice[T]) bool {
	if len(notices) == 0 {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, n := range notices {
		if n.holds {
			o.account.release(n.Batch)
		}
		o.count(n, -1)
	}
	if o.account.own(-noticeSize * int64(len(notices))); o.account.bytes > 0 {
		return false
	}
	o.account.budget.backlogs.Add(-1)
	overflowed := o.overflowed
	o.overflowed, o.latest = false, nil
	return overflowed
}

func (o *Outlet[T]) resume() {
	h := o.source.Hub
	h.Lock()
	defer h.Unlock()
	taps := o.refused
	o.refused = nil
	for i, t := range taps {
		if t.resume(i == 0); i%Slice == Slice-1 {
			h.Rest()
		}
	}
}

// full reports whether the budget forbids more. An empty queue is never full, so a revision of
// any size gets through. If it is full and refuse is set, its draining resumes the refused taps.
// It stays full until then, or the other taps could keep it from ever draining.
func (o *Outlet[T]) full(refuse bool) bool {
	a := &o.account
	full := a.bytes > 0 && (o.overflowed || !a.mayGrow() || (a.budget.limit > 0 && a.bytes > a.budget.limit/outletShare))
	o.overflowed = o.overflowed || (full && refuse)
	return full
}

// admitsAnswer reports whether t may have an Answer at that revision. Answers are of use only if all
// taps have the same, so the budget cannot refuse some. They are bounded instead to one for each tap,
// all at one revision.
func (o *Outlet[T]) admitsAnswer(t *Tap[T], revision int64) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.answers == 0 {
		o.answeredAt = revision
	}
	return t.answers == 0 && revision == o.answeredAt
}

// put queues n, unless it is one that may be refused and the outlet is full.
func (o *Outlet[T]) put(n Notice[T]) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	// Twins get the same batch one after another. It takes no more room for that, even if the
	// owner has taken the earlier notices meanwhile.
	again := n.Kind == Events && n.Batch == o.latest
	if !again && (n.Kind == Events || n.Kind == Periodic) && o.full(true) {
		return false
	}
	if n.Kind == Events && !again {
		o.latest = n.Batch
		stamped(n.Batch, &o.source.Hub.post).Outlets.Add(1)
	}
	inRow := again && o.queue.Len() > 0 && o.queue.Back().Batch == n.Batch
	n.holds = n.Kind == Events && !inRow
	if o.charge(n); inRow {
		o.queue.Back().holds, n.holds = false, true
	}
	if o.queue.Push(n); o.queue.Len() == 1 {
		o.wake()
	}
	return true
}

// Close cancels every tap. The notices that are left must still be taken and released.
func (o *Outlet[T]) Close() { o.shut(nil) }

// shut cancels every tap. If there is an ending, each is given it.
func (o *Outlet[T]) shut(ending *engine.Ending) {
	h := o.source.Hub
	h.Lock()
	defer h.Unlock()
	o.closed = true
	for n := 1; !o.taps.Empty(); n++ {
		t := o.taps.Front()
		if o.cancel(t); ending != nil {
			o.put(Notice[T]{Tap: t, Kind: Finished, Ending: ending})
		}
		if n%Slice == 0 {
			h.Rest()
		}
	}
}

package delivery

import (
	"errors"
	"iter"
	"math"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// outletShare is the part of the budget that one outlet may take, as a divisor. So a client that
// never reads leaves the others room for their bursts.
const outletShare = 8

// ErrClosed ends the taps of a Watcher that is closed.
var ErrClosed = errors.New("watchstream: the Watcher is closed")

// Outlet is the way out for watches whose consumer is a remote client. They have no channels and get
// no copies: all that the engine has for them waits in one queue, in order.
//
// T is what the owner keeps for each watch. The exported methods take the mutex. Take and Release are
// for one goroutine.
type Outlet[T any] struct {
	queue  queue[Label[T]]
	client *Client
	// engineFor chooses the engine of all taps, by the first of them.
	engineFor func(first wire.Spec) *engine.Engine
	engine    *engine.Engine
	wake      func()
	taps      collection.WalkList[Tap[T], *Tap[T]]
	closed    bool

	// refused has the taps that are to go on once the queue has drained. While there are any, the outlet
	// is full, or the other taps could keep it from ever draining.
	refused []*Tap[T]
	// latest is the last batch of events that was queued, until the queue has drained.
	latest *batch.Batch
	// oldest is the first notice of events that the owner last took, or that has come since. It is zero
	// while there is none.
	oldest     Notice[T]
	headerOnly *batch.Batch // the latest without events, which taps share

	audience engine.Audience
	// question is the owner's number for the progress that it waits for, or 0.
	// call is the engine's number for the same.
	question, call uint64
	// answers counts the notices of that kind, which are all at the revision answeredAt.
	answers    int
	answeredAt int64
}

// outlet is an [Outlet] of any type, as the hub sees it.
type outlet interface {
	shut(*engine.Ending)
	statuses() iter.Seq[Status]
}

// NewOutlet returns an outlet without watches. Both functions are called under the mutex, and must not
// block: engineFor for a watch that has no other beside it, and wake whenever there is more to take.
func NewOutlet[T any](h *Hub, client *Client, engineFor func(wire.Spec) *engine.Engine, wake func()) *Outlet[T] {
	o := &Outlet[T]{client: client, engineFor: engineFor, wake: wake}
	o.queue.hub, o.queue.consumer = h, o
	h.lock()
	defer h.unlock()
	h.clients.Set(client, client)
	return o
}

// Opening is a tap that is to start from a revision, or from the present if that is 0.
type Opening[T any] struct {
	Outlet   *Outlet[T]
	Tap      *Tap[T]
	Revision int64
}

// Open starts taps of one hub with the same spec, and does not wait for the server. If there are several,
// their revisions must be positive and ascending, and they fetch their history through one watcher.
func Open[T any](spec wire.Spec, twins ...Opening[T]) {
	h := twins[0].Outlet.queue.hub
	h.lock()
	defer h.unlock()
	for _, twin := range twins {
		twin.Outlet.open(twin.Tap, spec, twin.Revision, twins[0].Revision)
	}
}

// open does nothing once the owner has closed the outlet. If the Watcher is closed, it finishes t.
func (o *Outlet[T]) open(t *Tap[T], spec wire.Spec, revision, earliest int64) {
	h := o.queue.hub
	if h.closed && !o.closed {
		o.pushHeader(Label[T]{Tap: t, Kind: Finished, Ending: &engine.Ending{Err: ErrClosed}}, wire.Header{})
	}
	if h.closed || o.closed {
		return
	}
	e := o.engine
	if o.taps.Empty() {
		e = o.engineFor(spec)
	}
	h.outlets.Set(o, o)
	o.taps.Push(t)
	o.client.watches.Add(1)
	t.outlet = o
	if e != o.engine { // which numbers its calls afresh
		o.engine, o.audience, o.question = e, engine.Audience{}, 0
	}
	e.SubscribeWith(&t.subscriber, t, spec, revision, earliest)
}

// Cancel ends t with no further notice, though some may be in the queue. It may have ended already.
func (o *Outlet[T]) Cancel(t *Tap[T]) {
	o.queue.hub.lock()
	defer o.queue.hub.unlock()
	if t.Linked() {
		o.cancel(t)
	}
}

func (o *Outlet[T]) cancel(t *Tap[T]) {
	o.forget(t)
	o.engine.Cancel(&t.subscriber)
}

func (o *Outlet[T]) forget(t *Tap[T]) {
	o.taps.Remove(t)
	o.client.watches.Add(-1)
	if o.taps.Empty() {
		o.queue.hub.outlets.Delete(o)
	}
}

// Status describes t, which may have ended.
func (o *Outlet[T]) Status(t *Tap[T]) engine.Status {
	o.queue.hub.lock()
	defer o.queue.hub.unlock()
	return t.subscriber.Status()
}

// RecordEnding records that the owner has itself refused or ended a watch.
func (o *Outlet[T]) RecordEnding(spec wire.Spec, err error) {
	o.queue.hub.lock()
	defer o.queue.hub.unlock()
	o.queue.hub.endings.add(engine.Ending{Spec: &spec, Err: err}, o.client.Name)
}

// Ask has every tap given an [Answer] that is no older than the first call with that question. Zero
// withdraws the question. A tap that opens later is given none, and some answers are left out while
// earlier ones have not been released, so the owner must ask again until it has what it needs.
func (o *Outlet[T]) Ask(question uint64) {
	o.queue.hub.lock()
	defer o.queue.hub.unlock()
	if question == 0 || o.taps.Empty() {
		o.question = 0
		return
	}
	call := o.engine.RequestProgress(&o.audience)
	if question != o.question {
		o.question, o.call = question, call
	}
}

// Take fills buf, which must be empty, with notices up to its capacity. Each counts until it is released.
func (o *Outlet[T]) Take(buf []Notice[T]) []Notice[T] {
	o.queue.hub.lock()
	defer o.queue.hub.unlock()
	foundEvents := false
	for !o.queue.empty() && len(buf) < cap(buf) {
		var n Notice[T]
		n.Label, n.Reference = o.queue.pop()
		buf = append(buf, n)
		if n.Kind == Events && !foundEvents {
			o.oldest, foundEvents = n, true
		}
	}
	return buf
}

// Waiting reports whether there is anything to take.
func (o *Outlet[T]) Waiting() bool {
	o.queue.hub.lock()
	defer o.queue.hub.unlock()
	return !o.queue.empty()
}

// Keep returns a copy of n that counts until it is released in its turn.
func (o *Outlet[T]) Keep(n Notice[T]) Notice[T] {
	o.queue.hub.lock()
	defer o.queue.hub.unlock()
	o.queue.hold(n.Reference)
	o.count(n, +1)
	return n
}

// Release says that notices have been sent, or never will be.
func (o *Outlet[T]) Release(notices []Notice[T]) {
	if len(notices) == 0 {
		return
	}
	o.queue.hub.lock()
	defer o.queue.hub.unlock()
	for _, n := range notices {
		o.queue.release(n.Reference)
		o.count(n, -1)
	}
	if o.queue.references == 0 {
		o.drained()
	}
}

// Close cancels every tap. The notices that are left must still be taken and released.
func (o *Outlet[T]) Close() {
	o.queue.hub.lock()
	defer o.queue.hub.unlock()
	o.closed = true
	o.shut(nil)
	o.queue.hub.clients.Delete(o.client)
}

// shut cancels every tap. If there is an ending, each is given it.
func (o *Outlet[T]) shut(ending *engine.Ending) {
	for steps := 0; !o.taps.Empty(); o.queue.hub.pace(&steps) {
		t := o.taps.Front()
		o.cancel(t)
		if ending != nil {
			o.pushHeader(Label[T]{Tap: t, Kind: Finished, Ending: ending}, ending.Header)
		}
	}
}

// full reports whether the budget forbids more. An empty queue is never full, so a revision of any size
// gets through.
func (o *Outlet[T]) full() bool {
	return o.queue.references > 0 && (len(o.refused) > 0 || !o.queue.mayGrow() || o.shareLeft() < 0)
}

// shareLeft returns how far the outlet is below its share of the budget.
func (o *Outlet[T]) shareLeft() int64 {
	if limit := o.queue.hub.budget.limit; limit > 0 {
		return limit/outletShare - o.queue.bytes
	}
	return math.MaxInt64
}

func (o *Outlet[T]) push(label Label[T], r Reference) {
	wasEmpty := o.queue.empty()
	o.queue.push(label, r)
	o.count(Notice[T]{label, r}, +1)
	if wasEmpty {
		o.wake()
	}
}

// pushHeader queues a notice without events.
func (o *Outlet[T]) pushHeader(label Label[T], h wire.Header) {
	if o.headerOnly == nil || o.headerOnly.Header != h {
		o.headerOnly = &batch.Batch{Header: h}
	}
	o.push(label, Reference{Batch: o.headerOnly})
}

// count adds n to what is unread, or takes it off if sign is -1.
func (o *Outlet[T]) count(n Notice[T], sign int) {
	if n.Kind == Answer {
		o.answers += sign
		n.Tap.answers += int32(sign)
	}
	if n.Kind != Events {
		return
	}
	n.Tap.unreadEvents += sign * n.events()
	n.Tap.unreadBytes += int64(sign) * n.Batch.Size()
	if o.queue.events == 0 {
		o.oldest = Notice[T]{}
	} else if o.oldest.Tap == nil {
		o.oldest = n
	}
}

// refuse has t resumed when the queue has drained. Only the first of an outlet's taps is reported.
func (o *Outlet[T]) refuse(t *Tap[T]) {
	if t.refused {
		return
	}
	t.refused = true
	o.refused = append(o.refused, t)
	if len(o.refused) == 1 {
		t.report(report.Paused)
	}
}

func (o *Outlet[T]) drained() {
	taps := o.refused
	o.refused, o.latest = nil, nil
	if len(taps) > 0 && taps[0].Linked() {
		taps[0].report(report.Resumed)
	}
	steps := 0
	for _, t := range taps {
		t.refused = false
		if t.Linked() {
			o.engine.Resume(&t.subscriber)
		}
		o.queue.hub.pace(&steps)
	}
}

func (o *Outlet[T]) measure(now time.Duration) Unread {
	u := Unread{Events: o.queue.events, Bytes: o.queue.bytes}
	if u.Events > 0 {
		u.Age = max(1, now-o.oldest.Batch.QueuedAt)
	}
	return u
}

func (o *Outlet[T]) key() string { return o.oldest.Tap.subscriber.Key() }

// statuses gives each tap the age of the outlet's oldest event, as all its events wait behind that.
func (o *Outlet[T]) statuses() iter.Seq[Status] {
	return func(yield func(Status) bool) {
		for t := range o.taps.All() {
			u := Unread{Events: t.unreadEvents, Bytes: t.unreadBytes}
			if u.Events > 0 {
				u.Age = o.measure(o.queue.hub.now()).Age
			}
			if !yield(Status{t.subscriber.Status(), u, o.client.Name}) {
				return
			}
		}
	}
}

// Taps yields the status of every outlet's watches. The loop's body may release the mutex.
func (h *Hub) Taps() iter.Seq[Status] {
	return func(yield func(Status) bool) {
		for o := range h.outlets.All() {
			for st := range o.statuses() {
				if !yield(st) {
					return
				}
			}
		}
	}
}

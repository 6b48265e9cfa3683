package delivery

import (
	"math"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Watch is the owner of a [Channel]. It is passed to each call, so that an idle channel need not
// store it.
type Watch interface {
	Hub() *Hub
	// Key returns the key that it watches. It is not called once the watch has ended.
	Key() string
	// Resume calls [engine.Engine.Resume].
	Resume() (paused bool)
	// Cancelled reports whether its context has ended. It is called without the mutex.
	Cancelled() bool
	// Finished says that its channel is about to be closed, after [Channel.End]. It is called without
	// the mutex.
	Finished()
}

// Channel is the Go channel of one watch, which no other code sends on or closes. Its methods are those
// of an [engine.Sink]. After End only Close may be called, and after Close nothing.
type Channel struct {
	ch chan clientv3.WatchResponse
	// backlog is nil while the consumer keeps up.
	backlog *backlog
	state   channelState
	// cancelled is set by Close. If a response is on its way then, its sender closes ch.
	cancelled bool
}

// channelState says who serves a channel next.
type channelState uint8

const (
	idle        channelState = iota // nobody: everything has been read
	unconfirmed                     // nobody: the queue is empty, and the Go channel may have been read
	copying                         // a copier or the caller of Flush, with which it has a turn
	blocked                         // its own goroutine, which may have to wait for the consumer
)

// Ended returns a closed channel that holds err, unless that is nil.
func Ended(err error) clientv3.WatchChan {
	ch := make(chan clientv3.WatchResponse, 1)
	if err != nil {
		ch <- clientcompat.Failure(err)
	}
	close(ch)
	return ch
}

// Make makes the Go channel. It does not need the mutex.
func (c *Channel) Make() clientv3.WatchChan {
	c.ch = make(chan clientv3.WatchResponse, 1)
	return c.ch
}

// Created sends the notice that the watch was created. Nothing may have come before it, so there is
// room for it, and it is in the channel when Watch returns.
func (c *Channel) Created(w Watch, h wire.Header) {
	r := clientv3.WatchResponse{Created: true}
	setHeader(&r, h)
	c.ch <- r
	b := c.backlogFor(w)
	b.inChannel = copied{queuedAt: b.hub.now(), bytes: responseSize}
	b.own(responseSize)
	b.awaitReading()
}

// Deliver queues b.Events[from:], or as much of it as the budget allows. It returns how many events
// that is.
func (c *Channel) Deliver(w Watch, b *batch.Batch, from int) (taken int) {
	h := w.Hub()
	if !c.Full() {
		// While there is any room, a batch is taken whole, so that a small budget does not have a reader
		// fetch the same one many times.
		room := int64(math.MaxInt64)
		if h.budget.spent() {
			room = 0
		}
		r := fit(b, from, room)
		taken = r.events()
		if from+taken == len(b.Events) {
			c.push(w, r)
			return taken
		}
		c.enqueue(w, r) // even one event, because it is the queue's draining that resumes the watch
	}
	c.backlog.refused = true
	h.paused.add(c.backlog)
	h.reporter.Report(report.Change{State: report.Paused, Key: w.Key()})
	return taken
}

// maxUncopied is how many batches may wait for a copier before they count as unread. Until then it is
// the CPU that is behind, and not the consumer.
const maxUncopied = 16

// Full reports whether the budget forbids another batch. A watch with nothing behind its channel is
// never full, so a revision of any size gets through.
func (c *Channel) Full() bool {
	b := c.backlog
	return b != nil && (c.state == blocked || b.references >= maxUncopied) && !b.mayGrow()
}

// Progress queues a progress notice if the budget allows, and reports whether it did.
func (c *Channel) Progress(w Watch, h wire.Header) bool {
	if c.Full() {
		c.backlog.refused = true
		return false
	}
	c.push(w, Reference{Batch: &batch.Batch{Header: h}})
	return true
}

// Checkpoint queues a progress notice unless anything is unread, so that checkpoints cannot pile up.
func (c *Channel) Checkpoint(w Watch, h wire.Header) {
	if c.backlog != nil {
		c.backlog.freeIfRead()
	}
	if c.state == idle {
		c.push(w, Reference{Batch: &batch.Batch{Header: h}})
	}
}

// End queues a last response, which says why the watch ended. The channel is closed once that is sent.
func (c *Channel) End(w Watch, e engine.Ending) {
	b := c.backlogFor(w)
	b.hub.paused.forget(b)
	b.hub.endings.add(e, "")
	b.ending = &ending{spec: *e.Spec, response: b.hub.failures.response(e)}
	b.schedule()
}

// EndedSpec returns what the watch watched, if it has ended. The engine no longer knows by then.
func (c *Channel) EndedSpec() (wire.Spec, bool) {
	if c.backlog == nil || c.backlog.ending == nil {
		return wire.Spec{}, false
	}
	return c.backlog.ending.spec, true
}

// Close discards the backlog and closes the channel. If a response is on its way, its sender does so.
func (c *Channel) Close() {
	c.cancelled = true
	switch c.state {
	case idle:
		close(c.ch)
	case unconfirmed:
		c.backlog.close()
	case blocked:
		close(c.backlog.stop)
	case copying:
	}
}

// Unread returns what the consumer has yet to take.
func (c *Channel) Unread() Unread {
	if c.backlog == nil {
		return Unread{}
	}
	return c.backlog.measure(c.backlog.hub.now())
}

// push has r sent after all that came before it.
func (c *Channel) push(w Watch, r Reference) {
	// A backlog would take longer to set up than one event takes to copy, and would nearly always be
	// freed at once. Larger responses need one, so that their copies keep to the budget.
	if c.state == idle && r.events() <= 1 {
		c.state = copying
		w.Hub().assign(turn{channel: c, watch: w, batch: r.Batch, from: r.From})
		return
	}
	c.enqueue(w, r)
}

// enqueue is push by way of the backlog.
func (c *Channel) enqueue(w Watch, r Reference) {
	b := c.backlogFor(w)
	b.push(unlabelled{}, r)
	b.schedule()
	if b.hub.budget.spent() {
		b.hub.budget.confirm(confirmsWhenSpent)
	}
}

// backlogFor returns the channel's backlog, which is new if it had none.
func (c *Channel) backlogFor(w Watch) *backlog {
	if c.backlog == nil {
		h := w.Hub()
		b, ok := h.spare.Get().(*backlog)
		if !ok {
			b = new(backlog)
		}
		b.hub, b.consumer, b.watch, b.channel = h, b, w, c
		c.backlog = b
	}
	return c.backlog
}

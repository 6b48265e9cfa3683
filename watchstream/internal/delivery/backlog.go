package delivery

import (
	"reflect"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// Checking two unconfirmed backlogs for each new one keeps their list short. While the budget is
	// spent, more are checked, and for every response.
	confirmsPerBacklog = 2
	confirmsWhenSpent  = 16
)

var responseSize = int64(reflect.TypeFor[clientv3.WatchResponse]().Size())

// backlog is what a [Channel] has while its consumer is behind: the response in the Go channel, and the
// queue behind that.
type backlog struct {
	collection.Links[backlog] // on budget.unconfirmed while that is the channel's state
	queue[unlabelled]
	watch   Watch
	channel *Channel

	inChannel copied
	ending    *ending // nil until the watch ends
	// stop is closed to wake the goroutine of a channel that is cancelled. It is nil unless the channel is blocked.
	stop chan struct{}

	// refused is set if the watch is to be resumed once the queue is empty.
	refused bool
	// place is one more than its index in the hub's paused backlogs, or 0. reserved is the room that
	// was set aside when it was resumed from there, or 0.
	place    int
	reserved int64
}

// unlabelled is the label in a channel's queue, where all references are for one watch.
type unlabelled struct{}

// copied is one response that was made for the watch. It does not keep its batch alive.
type copied struct {
	queuedAt time.Duration
	bytes    int64
	events   int
}

// ending is the last response of a watch that has ended.
type ending struct {
	spec wire.Spec
	// response is slow, so it is called without the mutex.
	response func() clientv3.WatchResponse
}

// schedule sees to it that somebody serves the backlog.
func (b *backlog) schedule() {
	switch b.channel.state {
	case copying, blocked:
		return
	case unconfirmed:
		b.hub.budget.unconfirmed.Remove(b)
	case idle:
	}
	b.channel.state = copying
	b.hub.assign(b.turn())
}

func (b *backlog) turn() turn { return turn{channel: b.channel, watch: b.watch} }

// over reports whether nothing more is to be sent from the queue, now or later.
func (b *backlog) over() bool { return b.channel.cancelled || (b.ending != nil && b.empty()) }

// next plans the response to send next, and counts it against the budget. The queue must not be empty.
func (b *backlog) next() transfer {
	r := b.front()
	t := transfer{turn: b.turn(), to: b.extent(r), queued: true}
	t.batch, t.from = r.Batch, r.From
	t.bytes = b.charge(t)
	if len(b.channel.ch) == 0 {
		b.setInChannel(copied{})
	}
	return t
}

// charge counts the copy that t makes against the budget, and returns its size.
func (b *backlog) charge(t transfer) int64 {
	bytes := responseSize + t.batch.CopySize(t.from, t.to)
	t.batch.Copied = true
	b.own(bytes)
	return bytes
}

// extent returns the index at which the response for r ends. If many watches share a batch, their
// copies together can be far larger than it, so when the budget is short each gets one revision at a
// time.
func (b *backlog) extent(r Reference) int {
	events := r.Batch.Events
	shared := r.Batch.Copied || r.Batch.Holders > 1
	// The size is an estimate, since measuring the rest for each revision would take quadratic time.
	if r.events() <= 1 || !shared || b.hub.budget.affords(r.Batch.Size()*int64(r.events())/int64(len(events))) {
		return len(events)
	}
	return batch.FirstAfter(events, events[r.From].Kv.ModRevision)
}

// sent notes that t is in the channel, or was discarded because that is cancelled. It reports whether
// the caller has more to send. If not, the caller must not use the backlog again.
func (b *backlog) sent(t transfer) (hasMore bool) {
	switch {
	case !t.queued:
		b.hub.stamp(t.batch)
		t.bytes = b.charge(t)
	case t.to < len(t.batch.Events):
		b.skip(t.to - t.from)
	default:
		b.drop()
	}
	// The channel holds one response, so the previous one has been read.
	b.setInChannel(copied{queuedAt: t.batch.QueuedAt, bytes: t.bytes, events: t.to - t.from})
	switch {
	case b.over():
		b.finish()
	case b.empty():
		b.drained()
	default:
		return true
	}
	return false
}

func (b *backlog) setInChannel(c copied) {
	b.own(-b.inChannel.bytes)
	b.inChannel = c
}

func (b *backlog) drop() {
	_, r := b.pop()
	b.release(r)
}

// drained is called when the last of the queue has been sent. If it resumes the watch, the engine may
// deliver to any channel before it returns.
func (b *backlog) drained() {
	h, w, refused := b.hub, b.watch, b.refused
	h.paused.forget(b)
	b.refused, b.stop = false, nil
	b.awaitReading()
	if refused {
		h.resume(w)
	}
}

// awaitReading frees the backlog, whose queue is empty, now or when the channel is found to be read.
func (b *backlog) awaitReading() {
	if len(b.channel.ch) == 0 {
		b.free()
		return
	}
	budget := &b.hub.budget
	b.channel.state = unconfirmed
	budget.unconfirmed.Push(b)
	budget.confirm(confirmsPerBacklog)
}

func (b *backlog) freeIfRead() {
	if b.channel.state == unconfirmed && len(b.channel.ch) == 0 {
		b.free()
	}
}

// free takes the backlog, whose queue is empty, from its channel.
func (b *backlog) free() {
	h := b.hub
	if b.channel.state == unconfirmed {
		h.budget.unconfirmed.Remove(b)
	}
	b.setInChannel(copied{})
	b.channel.backlog, b.channel.state = nil, idle
	*b = backlog{queue: queue[unlabelled]{runs: b.runs}}
	h.spare.Put(b)
}

// close discards the queue and closes the channel.
func (b *backlog) close() {
	ch := b.channel.ch
	b.hub.paused.forget(b)
	for !b.empty() {
		b.drop()
	}
	b.free()
	close(ch)
}

func (b *backlog) measure(now time.Duration) Unread {
	u := Unread{Events: b.events, Bytes: b.bytes}
	switch {
	case b.inChannel.bytes > 0 && len(b.channel.ch) > 0:
		u.Events += b.inChannel.events
		u.Age = max(1, now-b.inChannel.queuedAt)
	case !b.empty():
		u.Age = max(1, now-b.front().Batch.QueuedAt)
	default:
		b.freeIfRead()
		return Unread{}
	}
	return u
}

func (b *backlog) key() string {
	if b.ending != nil {
		return b.ending.spec.Key
	}
	return b.watch.Key()
}

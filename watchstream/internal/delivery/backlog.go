package delivery

import (
	"reflect"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
)

// recountWhenSpent is how many channels are checked for having been read, for each new response, while
// the budget is spent. At other times, checking two for each one that is listed keeps the list short.
const recountWhenSpent = 16

var responseSize = int64(reflect.TypeFor[clientv3.WatchResponse]().Size())

// charge counts a watch's own copy of bt.Events[from:to] against the budget. The copy does not keep
// bt alive, so bt itself is counted only while a backlog holds it.
func (b *backlog) charge(bt *batch.Batch, from, to int) copied {
	c := copied{since: time.Duration(bt.HeldSince.Load()), events: to - from, bytes: responseSize + bt.CopySize(from, to)}
	bt.Copied.Store(true)
	b.account.own(c.bytes)
	return c
}

// sent notes that c is now in the channel. The channel holds one response, so the previous one has
// been read.
func (b *backlog) sent(c copied) {
	b.account.own(-b.inChannel.bytes)
	b.inChannel = c
}

// unlockAndList unlocks the backlog. If its only response is in the channel, no pump will notice when
// that is read, so it is listed with the budget, which checks from time to time.
func (b *backlog) unlockAndList() {
	list := b.state == unread && !b.listed
	b.listed = b.listed || list
	b.mu.Unlock()
	budget, n := b.account.budget, 2
	if list {
		budget.list(b)
	}
	if budget.spent() {
		n = recountWhenSpent
	}
	if list || n > 2 {
		budget.recount(n)
	}
}

// stillUnread reports whether a backlog that the budget has listed is to stay on the list.
func (b *backlog) stillUnread() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.retireIfRead()
	b.listed = b.state == unread
	return b.listed
}

// retireIfRead takes the backlog from its mailbox if the consumer has had all of it.
func (b *backlog) retireIfRead() {
	if b.state == unread && len(b.mailbox.ch) == 0 {
		b.settle(retired)
		b.mailbox.backlog.CompareAndSwap(b, nil)
	}
}

// settle gives all the backlog's bytes back to the budget, and puts it in a final state.
func (b *backlog) settle(state backlogState) {
	b.sent(copied{})
	for b.runs.Len() > 0 {
		b.advance(len(b.runs.Front().first.Events))
	}
	b.account.budget.backlogs.Add(-1)
	b.owner.post().register.remove(&b.entry)
	b.state = state
}

// advance drops the oldest batch's events before the index to. If none is left, it drops the batch.
func (b *backlog) advance(to int) {
	r := b.runs.First()
	b.events -= to - r.from
	if r.from = to; to < len(r.first.Events) {
		return
	}
	b.account.release(r.first)
	if r.first != r.last {
		r.first, r.from = r.first.Next(), 0
		return
	}
	b.runs.Pop()
	b.account.own(-runSize)
}

func (b *backlog) startPump() {
	if b.state == unread {
		b.state, b.stop = pumping, make(chan struct{})
		b.owner.post().goroutines.Go(b.pump)
	}
}

func (b *backlog) pump() {
	o, p := b.owner, b.owner.post()
	b.mu.Lock()
	for b.runs.Len() > 0 && !b.stopped() {
		bt, from := b.runs.Front().first, b.runs.Front().from
		to := p.extent(bt, from)
		c := b.charge(bt, from, to)
		b.mu.Unlock()
		b.send(response(bt, from, to))
		b.mu.Lock()
		b.sent(c)
		b.advance(to)
	}
	if b.last == nil && !b.stopped() {
		refused := b.refused
		b.state, b.refused = unread, false
		b.unlockAndList()
		if refused {
			o.drained()
		}
		return
	}
	last := b.last
	b.mu.Unlock()
	if last != nil {
		if r, ok := last(); ok {
			b.send(r)
		}
	}
	b.mu.Lock()
	b.settle(closed)
	b.mu.Unlock()
	close(b.mailbox.ch)
	o.finished()
}

func (b *backlog) send(r clientv3.WatchResponse) {
	// Once one response has been discarded, no later one may get through.
	if !b.stopped() {
		select {
		case b.mailbox.ch <- r:
		case <-b.stop:
		}
	}
}

func (b *backlog) stopped() bool {
	select {
	case <-b.stop:
		return true
	default:
		return false
	}
}

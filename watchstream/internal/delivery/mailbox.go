package delivery

import (
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// owner is the watch that a mailbox belongs to.
type owner interface {
	// post returns what all mailboxes of the Watcher share.
	post() *post
	// drained is called by the pump when a backlog that refused a response is empty.
	drained()
	// finished is called by the pump after it has closed the channel.
	finished()
	// overdue is called, with no lock held, when the backlog has gone unread for long. So have
	// that many others, whose owners are not told.
	overdue(u Unread, others int)
}

// post is what the mailboxes of one Watcher share.
type post struct {
	budget     budget
	register   register
	goroutines sync.WaitGroup
}

// mailbox is one watch's channel and the backlog behind it. No other code sends on that
// channel or closes it. A response goes straight to the channel while that has room. A
// goroutine, the pump, runs only while others wait behind it.
//
// No method blocks. The owner must not call put, end and close concurrently. After end it may call
// only close, and after close nothing.
type mailbox struct {
	ch chan clientv3.WatchResponse
	// backlog is nil while the consumer has had everything, as far as is known.
	backlog atomic.Pointer[backlog]
}

type backlogState uint8

const (
	unread  backlogState = iota // only the channel holds a response
	pumping                     // the pump has the channel
	closed                      // the channel is closed, or the pump is about to close it
	retired                     // it was all read, and is no longer the mailbox's
)

// run is a chain of linked batches, from first to last. The events of first before the index from have
// been delivered.
type run struct {
	first, last *batch.Batch
	from        int
}

// runSize is the memory of a queued run. It is doubled because a queue is half empty on average.
var runSize = 2 * int64(reflect.TypeFor[run]().Size())

// copied is the cost to the budget of one response that has been copied for the watch.
type copied struct {
	// since is the HeldSince of its batch, or 0 if there is no such response.
	since  time.Duration
	bytes  int64
	events int
}

type backlog struct {
	entry entry

	owner   owner
	mailbox *mailbox
	stop    chan struct{} // made for the pump, and closed by close

	mu        sync.Mutex
	state     backlogState
	runs      collection.FIFO[run]
	events    int // in runs
	inChannel copied
	account   account
	last      func() (clientv3.WatchResponse, bool) // set by end
	refused   bool
	listed    bool // with the budget
}

func (m *mailbox) open() clientv3.WatchChan {
	m.ch = make(chan clientv3.WatchResponse, 1)
	return m.ch
}

// putCreated delivers the notice that the watch was created. It must come before any put.
func (m *mailbox) putCreated(o owner, h wire.Header) {
	r := clientv3.WatchResponse{Created: true}
	setHeader(&r, h)
	m.ch <- r
	b := m.ensure(nil, o)
	b.sent(b.charge(stamped(&batch.Batch{Header: h}, o.post()), 0, 0))
	b.unlockAndList()
}

// stamped notes the time at which bt began to wait for a consumer, unless that is known.
func stamped(bt *batch.Batch, p *post) *batch.Batch {
	if bt.HeldSince.Load() == 0 {
		bt.HeldSince.CompareAndSwap(0, int64(p.register.now()))
	}
	return bt
}

// empty reports whether the consumer has taken everything. It may be called beside any other method.
func (m *mailbox) empty() bool {
	b := m.lock()
	if b == nil {
		return true
	}
	defer b.mu.Unlock()
	return len(m.ch) == 0 && b.runs.Len() == 0
}

// full reports whether the budget forbids another batch. If so, and refuse is set, the owner is told
// when the backlog has drained. It may be called concurrently with any other method.
//
// A backlog with nothing behind its channel is never full, so a revision of any size gets through.
func (m *mailbox) full(refuse bool) bool {
	b := m.lock()
	if b == nil {
		return false
	}
	defer b.mu.Unlock()
	full := b.state == pumping && !b.account.mayGrow()
	b.refused = b.refused || (full && refuse)
	return full
}

// put delivers the events of bt from the given index, now or in their turn.
func (m *mailbox) put(o owner, bt *batch.Batch, from int) {
	p := o.post()
	b := m.lock()
	if (b == nil || b.state == unread) && len(m.ch) == 0 {
		to := p.extent(bt, from)
		m.ch <- response(bt, from, to)
		if b == nil && len(m.ch) == 0 && to == len(bt.Events) {
			return // a consumer was waiting, which is the usual case
		}
		b = m.ensure(b, o)
		b.sent(b.charge(stamped(bt, p), from, to))
		if from = to; to == len(bt.Events) {
			b.unlockAndList()
			return
		}
	}
	b = m.ensure(b, o)
	defer b.unlockAndList()
	b.account.hold(stamped(bt, p))
	b.events += len(bt.Events) - from
	if b.runs.Len() > 0 && from == 0 && bt.Follows(b.runs.Back().last) {
		b.runs.Back().last = bt
	} else {
		b.account.own(runSize)
		b.runs.Push(run{first: bt, last: bt, from: from})
	}
	b.startPump()
}

// extent returns the index in bt at which the next response ends. If many watches share bt, their
// copies together can be far larger than it, so when the budget is short each gets one revision at a
// time.
func (p *post) extent(bt *batch.Batch, from int) int {
	n := len(bt.Events) - from
	shared := bt.Copied.Load() || bt.Holders.Load() > 1
	// The size is an estimate, since measuring the rest for each revision would take quadratic time.
	if n <= 1 || !shared || p.budget.affords(bt.Size()*int64(n)/int64(len(bt.Events))) {
		return len(bt.Events)
	}
	return batch.FirstAfter(bt.Events, bt.Events[from].Kv.ModRevision)
}

// end delivers the backlog, then the response that last returns, if any, and then closes the channel.
// last is called on the pump's goroutine, so it may block.
func (m *mailbox) end(o owner, last func() (clientv3.WatchResponse, bool)) {
	b := m.ensure(m.lock(), o)
	defer b.mu.Unlock()
	b.last = last
	b.startPump()
}

// close discards the backlog and closes the channel.
func (m *mailbox) close() {
	b := m.lock()
	if b == nil {
		close(m.ch)
		return
	}
	defer b.mu.Unlock()
	if b.state == unread {
		b.settle(closed)
		close(m.ch)
	} else {
		close(b.stop)
	}
}

// lock returns the backlog, locked, or nil if there is none.
func (m *mailbox) lock() *backlog {
	b := m.backlog.Load()
	if b == nil {
		return nil
	}
	b.mu.Lock()
	if b.state == retired {
		b.mu.Unlock()
		return nil
	}
	return b
}

// ensure returns b, which is the result of lock. If that is nil, it returns a new backlog, also
// locked.
func (m *mailbox) ensure(b *backlog, o owner) *backlog {
	if b == nil {
		p := o.post()
		b = &backlog{owner: o, mailbox: m, account: account{budget: &p.budget}}
		b.mu.Lock()
		p.budget.backlogs.Add(1)
		b.entry.holder = b
		p.register.add(&b.entry)
		m.backlog.Store(b)
	}
	return b
}

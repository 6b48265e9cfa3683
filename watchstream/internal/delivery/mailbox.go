package delivery

import (
	"sync"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// Owner is the watch that a mailbox belongs to.
type Owner interface {
	// Budget returns the budget that the backlog counts against.
	Budget() *Budget
	// Go runs the pump on a goroutine.
	Go(pump func())
	// Drained is called by the pump when a backlog that refused a response is empty.
	Drained()
	// Finished is called by the pump after it has closed the channel.
	Finished()
}

// Mailbox is one watch's channel and the backlog behind it. No other code sends on that
// channel or closes it. A response goes straight to the channel while there is no backlog.
// A goroutine, the pump, runs only while there is one.
//
// It never blocks its owner, who must not call its methods concurrently, and
// who may call only Close after End and nothing after Close.
type Mailbox struct {
	ch chan clientv3.WatchResponse
	// backlog is set by the owner and cleared by the pump. A pump that closes the
	// channel leaves it set, which is how Close knows not to do so again.
	backlog atomic.Pointer[backlog]
}

type item struct {
	response clientv3.WatchResponse
	cost     Cost
}

type backlog struct {
	stop chan struct{} // closed by Close

	mu      sync.Mutex
	items   collection.FIFO[item] // the front one is being sent
	account Account
	last    func() (clientv3.WatchResponse, bool) // set by End
	refused bool
	retired bool // the pump has left, and the channel is the owner's again
}

// Open makes the channel and returns it.
func (m *Mailbox) Open() clientv3.WatchChan {
	m.ch = make(chan clientv3.WatchResponse, 1)
	return m.ch
}

// Offer hands r to the channel if that is possible now and in order. If it is not,
// the caller is to [Mailbox.Queue] it.
func (m *Mailbox) Offer(r *clientv3.WatchResponse) bool {
	if m.backlog.Load() != nil {
		return false
	}
	select {
	case m.ch <- *r:
		return true
	default:
		return false
	}
}

// Queue appends r to the backlog and reports true. If the budget forbids that, it
// reports false, and the owner is told when the backlog has drained.
func (m *Mailbox) Queue(owner Owner, r *clientv3.WatchResponse, cost Cost) bool {
	b := m.lockBacklog(owner)
	defer b.mu.Unlock()
	if !b.account.MayGrow() {
		b.refused = true
		return false
	}
	b.account.Charge(cost)
	b.items.Push(item{*r, cost})
	return true
}

// End delivers the backlog, then the response from last if it gives one, and then
// closes the channel. It is the pump that calls last, which may therefore block.
func (m *Mailbox) End(owner Owner, last func() (clientv3.WatchResponse, bool)) {
	b := m.lockBacklog(owner)
	defer b.mu.Unlock()
	b.last = last
}

// Close discards the backlog and closes the channel.
func (m *Mailbox) Close() {
	if b := m.lockRunning(); b != nil {
		defer b.mu.Unlock()
		close(b.stop)
		return
	}
	close(m.ch)
}

// lockRunning returns the backlog, locked, or nil if there is none.
func (m *Mailbox) lockRunning() *backlog {
	b := m.backlog.Load()
	if b == nil {
		return nil
	}
	b.mu.Lock()
	if b.retired {
		b.mu.Unlock()
		return nil
	}
	return b
}

// lockBacklog is lockRunning, but starts a backlog if there is none.
func (m *Mailbox) lockBacklog(owner Owner) *backlog {
	if b := m.lockRunning(); b != nil {
		return b
	}
	b := &backlog{stop: make(chan struct{}), account: owner.Budget().Open()}
	b.mu.Lock()
	m.backlog.Store(b)
	owner.Go(func() { m.pump(owner, b) })
	return b
}

func (m *Mailbox) pump(owner Owner, b *backlog) {
	for sent := false; ; sent = true {
		r, ok := m.advance(b, sent)
		if !ok || !m.send(b, r) {
			break
		}
	}
	last, refused, retired := b.settle()
	if retired {
		if refused {
			owner.Drained()
		}
		return
	}
	if last != nil {
		if r, ok := last(); ok {
			m.send(b, r)
		}
	}
	close(m.ch)
	owner.Finished()
}

// advance drops the response that was just sent and returns the next. If there is
// none and the channel is to stay open, it retires the backlog.
func (m *Mailbox) advance(b *backlog, sent bool) (clientv3.WatchResponse, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if sent {
		b.account.Refund(b.items.Pop().cost)
	}
	if b.items.Len() > 0 {
		return b.items.Front().response, true
	}
	if b.last == nil && !b.stopped() {
		b.retired = true
		m.backlog.Store(nil)
	}
	return clientv3.WatchResponse{}, false
}

func (m *Mailbox) send(b *backlog, r clientv3.WatchResponse) bool {
	// Once one response has been discarded, no later one may get through.
	if b.stopped() {
		return false
	}
	select {
	case m.ch <- r:
		return true
	case <-b.stop:
		return false
	}
}

// settle gives back what the backlog holds, and tells the pump what is left to do.
func (b *backlog) settle() (last func() (clientv3.WatchResponse, bool), refused, retired bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.items.Len() > 0 {
		b.account.Refund(b.items.Pop().cost)
	}
	b.account.Close()
	return b.last, b.refused, b.retired
}

func (b *backlog) stopped() bool {
	select {
	case <-b.stop:
		return true
	default:
		return false
	}
}

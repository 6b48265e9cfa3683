package delivery

import (
	"sync"
	"sync/atomic"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// Over the limit, a backlog may still grow up to limit / headroom / number of backlogs. Without that,
// one stuck watch would get every healthy one paused at its first burst.
const headroom = 8

// budget accounts for the bytes in all backlogs of one Watcher, and decides which of
// them may grow. It is safe for concurrent use.
type budget struct {
	limit      int64 // 0 for none
	used, peak atomic.Int64
	backlogs   atomic.Int64

	// Go gives no signal when a channel is read. So the backlogs whose only response is in the channel
	// are listed here, and checked in turn.
	mu     sync.Mutex
	unread collection.FIFO[*backlog]
}

func (b *budget) add(n int64) {
	used := b.used.Add(n)
	for peak := b.peak.Load(); used > peak && !b.peak.CompareAndSwap(peak, used); {
		peak = b.peak.Load()
	}
}

func (b *budget) spent() bool { return b.limit > 0 && b.used.Load() >= b.limit }

// affords reports whether n more bytes would still leave half of the budget free.
func (b *budget) affords(n int64) bool { return b.limit == 0 || b.used.Load()+n <= b.limit/2 }

func (b *budget) list(l *backlog) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.unread.Push(l)
}

func (b *budget) listed() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.unread.Len()
}

func (b *budget) nextListed() *backlog {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.unread.Len() == 0 {
		return nil
	}
	return b.unread.Pop()
}

// recount checks up to n listed channels, and frees the bytes of those that have been read. The caller
// must hold no backlog's lock.
func (b *budget) recount(n int) {
	for range min(n, b.listed()) {
		if l := b.nextListed(); l != nil && l.stillUnread() {
			b.list(l)
		}
	}
}

// account is one backlog's part of a budget. It is not safe for concurrent use.
type account struct {
	budget *budget
	bytes  int64 // counts shared batches in full
}

// mayGrow reports whether the backlog may take another response.
func (a *account) mayGrow() bool {
	b := a.budget
	return !b.spent() || a.bytes <= b.limit/headroom/max(1, b.backlogs.Load())
}

// own counts n bytes that the backlog alone holds, or gives them back if n is negative.
func (a *account) own(n int64) {
	a.bytes += n
	a.budget.add(n)
}

// hold counts b in full for this account. The budget counts it only once, however many backlogs hold
// it.
func (a *account) hold(b *batch.Batch) {
	a.bytes += b.Size()
	if b.Holders.Add(1) == 1 {
		a.budget.add(b.Size())
	}
}

func (a *account) release(b *batch.Batch) {
	a.bytes -= b.Size()
	if b.Holders.Add(-1) == 0 {
		a.budget.add(-b.Size())
	}
}

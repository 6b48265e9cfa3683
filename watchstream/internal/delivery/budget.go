package delivery

import (
	"math"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// Over the limit, a backlog may still grow up to limit / headroom / number of backlogs. Without that,
// one stuck watch would get every healthy one paused at its first burst.
const headroom = 8

// budget counts the bytes in all backlogs of one Watcher.
type budget struct {
	limit      int64 // 0 for none
	used, peak int64
	// accounts has those that hold anything, and backlogs is their number.
	accounts collection.WalkList[account, *account]
	backlogs int64
	// unconfirmed has the backlogs whose only response is in the channel. Go gives no signal when a
	// channel is read, so they are checked in turn.
	unconfirmed collection.List[backlog, *backlog]
}

func (b *budget) add(n int64) {
	b.used += n
	b.peak = max(b.peak, b.used)
}

// hold counts a reference to bt. The batch counts once, however many there are.
func (b *budget) hold(bt *batch.Batch) {
	bt.Holders++
	if bt.Holders == 1 {
		b.add(bt.Size())
	}
}

func (b *budget) release(bt *batch.Batch) {
	bt.Holders--
	if bt.Holders == 0 {
		b.add(-bt.Size())
	}
}

// left returns how far the backlogs are below the limit.
func (b *budget) left() int64 {
	if b.limit == 0 {
		return math.MaxInt64
	}
	return b.limit - b.used
}

func (b *budget) spent() bool { return b.left() <= 0 }

// affords reports whether n more bytes would still leave half of the budget free.
func (b *budget) affords(n int64) bool { return b.limit == 0 || b.used+n <= b.limit/2 }

// confirm checks n of the unconfirmed backlogs, and frees those that have been read.
func (b *budget) confirm(n int) {
	for ; n > 0 && !b.unconfirmed.Empty(); n-- {
		b.unconfirmed.Rotate().freeIfRead()
	}
}

// account is one backlog's part of the budget.
type account struct {
	collection.Links[account] // on budget.accounts while bytes is above zero
	hub                       *Hub
	consumer                  consumer
	// bytes counts in full what is shared with other backlogs.
	bytes int64
	// reported is set once the backlog has been logged as overdue.
	reported bool
}

// consumer is the channel's backlog or the outlet that an account belongs to.
type consumer interface {
	// measure returns what is unread. It frees what it finds to have been read.
	measure(now time.Duration) Unread
	// key returns that of the watch with the oldest unread response.
	key() string
}

// mayGrow reports whether the budget lets the backlog take another batch.
func (a *account) mayGrow() bool {
	b := &a.hub.budget
	return !b.spent() || a.bytes <= b.limit/headroom/max(1, b.backlogs)
}

// own counts n bytes that the backlog alone holds, or gives them back if n is negative.
func (a *account) own(n int64) {
	a.hub.budget.add(n)
	a.add(n)
}

// add changes the account, but not the budget's total.
func (a *account) add(n int64) {
	a.bytes += n
	switch b := &a.hub.budget; {
	case a.bytes > 0 && !a.Linked():
		b.accounts.Push(a)
		b.backlogs++
		a.hub.scheduleOverdueSearch()
	case a.bytes == 0 && a.Linked():
		b.accounts.Remove(a)
		b.backlogs--
		a.reported = false
	}
}

package delivery

import "sync/atomic"

// Past the limit, backlogs share a further limit/headroom bytes equally. Without
// that, one stuck watch would get every healthy one paused at its first burst.
const headroom = 8

// Budget accounts for the bytes in all backlogs of one Watcher, and decides which of
// them may grow. It is safe for concurrent use.
type Budget struct {
	limit      int64
	used, peak atomic.Int64
	backlogs   atomic.Int64
}

// NewBudget returns a budget of limit bytes. Zero means no limit.
func NewBudget(limit int64) *Budget { return &Budget{limit: limit} }

// Used returns the bytes that are held now.
func (b *Budget) Used() int64 { return b.used.Load() }

// Peak returns the most bytes that were ever held.
func (b *Budget) Peak() int64 { return b.peak.Load() }

func (b *Budget) add(n int64) {
	used := b.used.Add(n)
	for peak := b.peak.Load(); used > peak && !b.peak.CompareAndSwap(peak, used); {
		peak = b.peak.Load()
	}
}

// Payload is the keys and values of one response from the server. Twins share
// them, so the budget counts them once for as long as any backlog holds them.
type Payload struct {
	bytes   int64
	holders atomic.Int64
}

// NewPayload returns a payload that no backlog holds yet.
func NewPayload(bytes int64) *Payload { return &Payload{bytes: bytes} }

// Cost is what one queued response weighs.
type Cost struct {
	// Own is the size of the structs that belong to this response alone.
	Own int64
	// Payload is nil for a response without events.
	Payload *Payload
}

// Account is one backlog's part of a budget. It is not safe for concurrent use.
type Account struct {
	budget *Budget
	bytes  int64 // counts shared payloads in full
}

// Open returns the account for a new backlog.
func (b *Budget) Open() Account {
	b.backlogs.Add(1)
	return Account{budget: b}
}

// Close ends the account, after every charge has been refunded.
func (a *Account) Close() { a.budget.backlogs.Add(-1) }

// MayGrow reports whether the backlog may take another response. An empty one
// always may, so a revision of any size gets through.
func (a *Account) MayGrow() bool {
	b := a.budget
	return b.limit == 0 || b.used.Load() < b.limit || a.bytes <= b.limit/headroom/b.backlogs.Load()
}

// Charge counts a response that enters the backlog.
func (a *Account) Charge(c Cost) {
	added := c.Own
	a.bytes += c.Own
	if p := c.Payload; p != nil {
		a.bytes += p.bytes
		if p.holders.Add(1) == 1 {
			added += p.bytes
		}
	}
	a.budget.add(added)
}

// Refund undoes [Account.Charge].
func (a *Account) Refund(c Cost) {
	freed := c.Own
	a.bytes -= c.Own
	if p := c.Payload; p != nil {
		a.bytes -= p.bytes
		if p.holders.Add(-1) == 0 {
			freed += p.bytes
		}
	}
	a.budget.add(-freed)
}

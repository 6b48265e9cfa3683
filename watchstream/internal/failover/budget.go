package failover

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// budgetSize is how many second attempts may be in flight, or have been in vain.
	budgetSize = 32
	// budgetRefill is the time after which one that was in vain is forgotten.
	budgetRefill = time.Second
)

// budget throttles all second attempts of a client. One that wins costs nothing, since the first
// would not have done. So a dead member's reads all go elsewhere, and a slow cluster gets few twice.
type budget struct {
	spent atomic.Uint64

	mu sync.Mutex
	// full is when the budget will be whole again.
	full time.Time
}

// take reports whether a second attempt may be made, and counts it if so.
func (b *budget) take() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	debt := max(0, time.Until(b.full)) + budgetRefill
	if debt > budgetSize*budgetRefill {
		return false
	}
	b.full = time.Now().Add(debt)
	b.spent.Add(1)
	return true
}

// refund gives back what a second attempt that has won took.
func (b *budget) refund() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.full = b.full.Add(-budgetRefill)
}

package delivery

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
)

func unreadOwner(t *testing.T, p *post) *testOwner {
	o := &testOwner{shared: p}
	o.mailbox.open()
	t.Cleanup(o.mailbox.close)
	return o
}

// fillUp puts batches until the mailbox is full, and returns how many that took.
func fillUp(t *testing.T, o *testOwner) (n int64) {
	for ; !o.mailbox.full(false); n++ {
		require.Less(t, n, o.shared.budget.limit/batchOf(0, 1).CopySize(0, 1), "it is never full")
		o.mailbox.put(o, batchOf(n, 1), 0)
	}
	return n
}

func TestAStuckWatchLeavesOthersRoomForABurstButNoMore(t *testing.T) {
	const limit = 1 << 20
	p := &post{budget: budget{limit: limit}}
	stuck := fillUp(t, unreadOwner(t, p))
	burst := fillUp(t, unreadOwner(t, p))
	require.Greater(t, burst, stuck/(4*headroom))
	require.Less(t, p.budget.used.Load(), int64(limit+limit/headroom))
}

// A batch keeps alive all that are linked behind it, and the budget does not count those.
func TestABatchThatIsHeldKeepsOnlyAFewLaterOnesAlive(t *testing.T) {
	o := unreadOwner(t, new(post))
	var batches []*batch.Batch
	for n := range int64(2000) {
		batches = append(batches, batchOf(n, 1))
		o.mailbox.put(o, batches[n], 0)
	}
	for _, first := range batches[:10] {
		var alive int64
		for b := first; b != nil; b = b.Next() {
			alive += b.Size()
		}
		require.LessOrEqual(t, alive, int64(64<<10))
	}
}

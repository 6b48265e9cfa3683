package delivery

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
)

func TestAStuckWatchLeavesOthersRoomForABurstButNoMore(t *testing.T) {
	const limit = 1 << 20
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, limit, 2)
		stuck := r.fillUp(r.watches[0], 0)
		burst := r.fillUp(r.watches[1], 0)
		require.Greater(t, burst, stuck/(4*headroom))
		require.Less(t, r.Totals().Bytes, int64(limit+limit/headroom))
	})
}

func TestWhatWaitsToBeCopiedKeepsToTheBudgetToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1, 1)
		r.each(func(w *testWatch) {
			for range 1 + maxUncopied {
				require.Equal(t, 1, w.deliver(r.nextBatch(1, 0)))
			}
			require.Zero(t, w.deliver(r.nextBatch(1, 0)))
		})
	})
}

func TestAResponseCountsUntilItIsTakenFromTheChannel(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 1)
		w := r.watches[0]
		r.offer(w, 1000)
		require.Greater(t, r.Totals().Bytes, int64(1000))
		w.take(1)
		require.Zero(t, r.Totals().Bytes)
		require.Nil(t, w.channel.backlog)
	})
}

func TestTwinsThatFallBehindTogetherHoldNothingForEachBatch(t *testing.T) {
	const twins, batches = 100, 200
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, twins)
		r.put(batches)
		require.Less(t, r.Totals().Bytes, twins*batches*new(backlog).runSize()/4)
	})
}

// A batch keeps alive all that are linked behind it, and the budget does not count those.
func TestABatchThatIsHeldKeepsOnlyAFewLaterOnesAlive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 1)
		var batches []*batch.Batch
		for n := range 2000 {
			batches = append(batches, r.nextBatch(1, 0))
			r.each(func(w *testWatch) { w.deliver(batches[n]) })
		}
		synctest.Wait()
		for _, first := range batches[:10] {
			var alive int64
			for b := first; b != nil; b = b.Next() {
				alive += b.Size()
			}
			require.LessOrEqual(t, alive, int64(64<<10))
		}
	})
}

func TestOverBudgetTwinsShareTheFirstWholeRevisionsOfALargeBatch(t *testing.T) {
	const size = minPart / 4
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1, 3)
		r.offer(r.watches[0], 0)
		b := r.nextBatch(20, size)
		b.Events[4].Kv.ModRevision = b.Events[3].Kv.ModRevision
		r.locked(func() {
			for _, w := range r.watches[1:] {
				require.Equal(t, 5, w.deliver(b))
			}
			require.Less(t, r.budget.used, int64(6*size))
		})
	})
}

func TestAnIdleWatchThatTakesOneLargeEventOfABatchIsResumedForTheRest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 1, 2)
		r.offer(r.watches[0], 0) // which spends the budget
		w := r.watches[1]
		r.locked(func() { require.Equal(t, 1, w.deliver(r.nextBatch(2, minPart))) })
		w.take(1)
		require.Equal(t, 1, w.resumes)
	})
}

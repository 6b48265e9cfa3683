package contract

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// etcd takes 100 ms to start a catch-up, so resuming each watch when its turn came would take 10 s.
func TestLongPausedWatchesThatAreReadInTurnAreResumedAheadOfTheReader(t *testing.T) {
	const watches, writes, size, budget = 100, 7, 8 * kib, 4 * mib
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var tap wiretap
		_, w := connect(t, c, []embedtest.ClientOption{tap.option}, watchstream.WithBacklogBudget(budget))
		channels, revisions := make([]clientv3.WatchChan, watches), make([][]int64, watches)
		for i := range channels {
			channels[i] = w.Watch(t.Context(), fmt.Sprint("/k/", i))
		}
		for range writes {
			for i := range channels {
				revisions[i] = append(revisions[i], fill(t, c.Client(), fmt.Sprint("/k/", i), 1, size)...)
			}
		}
		eventually(t, "every watch to be paused", func() bool { return w.Stats().PausedWatches == watches })

		began := time.Now()
		for i, ch := range channels {
			expect(t, ch, revisions[i]...)
		}
		require.Less(t, time.Since(began), 2500*time.Millisecond)
		require.EqualValues(t, watches, w.Stats().Pauses, "none is paused twice")
		require.LessOrEqual(t, tap.valueBytes.Load(), int64(watches*(writes+1)*size), "only the refused event comes twice")
		require.Less(t, w.Stats().BacklogPeakBytes, int64(budget+budget/8))
	})
}

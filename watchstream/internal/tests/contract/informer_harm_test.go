package contract

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// Allocations stand for work here. They are the whole process's, so the test is not parallel.
func TestAConsistentReadCostsNoMoreBesideIdleInformers(t *testing.T) {
	long(t)
	inTurn(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		cli := m.client(t, configOf(t, c))
		start := func(prefix string) *informer.Informer {
			inf, err := informer.New(t.Context(), cli, prefix)
			require.NoError(t, err)
			t.Cleanup(inf.Stop)
			require.NoError(t, inf.WaitSynced(bounded(t)))
			return inf
		}
		read := start("/read/")
		cost := func() float64 {
			const reads = 50
			time.Sleep(500 * time.Millisecond) // for the watches to open
			began := time.Now()
			allocations := testing.AllocsPerRun(reads, func() {
				put(t, c.Client(), "/other", "") // which takes progress to get past
				_, err := read.Snapshot(bounded(t))
				require.NoError(t, err)
			})
			t.Logf("%v allocations and %v for a write and a read", allocations, time.Since(began)/reads)
			return allocations
		}
		alone := cost()
		for i := range 300 {
			start(fmt.Sprint("/idle/", i, "/"))
		}
		require.Less(t, cost(), 1.5*alone)
	})
}

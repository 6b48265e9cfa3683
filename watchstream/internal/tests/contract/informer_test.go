package contract

import (
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// The informer has its own tests. This one is here to meet every kind of server.
func TestOnAnyServerAnInformersReadsAreConsistent(t *testing.T) {
	eachTarget(t, []string{"ours"}, nil, func(x *target) {
		x.put("/in/listed", "")
		inf, err := informer.New(x.Context(), x.cli, "/in/")
		require.NoError(x, err)
		defer inf.Stop()
		require.NoError(x, inf.WaitSynced(bounded(x.T)))

		requireKeys := func(n int) {
			x.put("/out", "") // a revision that no event will announce
			snapshot, err := inf.Snapshot(bounded(x.T))
			require.NoError(x, err)
			require.Equal(x, n, snapshot.Len())
		}
		for i := range 5 {
			x.put("/in/"+strconv.Itoa(i), "")
			requireKeys(i + 2)
		}
		x.delete("/in/listed")
		requireKeys(5)
	})
}

// Allocations stand for work here. They are the whole process's, so the test is not parallel.
func TestLoadAConsistentReadCostsNoMoreBesideIdleInformers(t *testing.T) {
	underLoad(t)
	eachCase(t, stockAndNew, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		cli := m.client(t, configOf(c))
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
			allocations := testing.AllocsPerRun(reads, func() {
				put(t, c.Client(), "/other", "") // which takes progress to get past
				_, err := read.Snapshot(bounded(t))
				require.NoError(t, err)
			})
			t.Logf("%v allocations for a write and a read", allocations)
			return allocations
		}
		alone := cost()
		for i := range 300 {
			start(fmt.Sprint("/idle/", i, "/"))
		}
		require.Less(t, cost(), 1.5*alone)
	})
}

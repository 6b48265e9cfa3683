package proxy

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // the first only moves pooled buffers to the victim cache
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// etcd sends each client's history in one response. The test is not parallel, because the heap is the
// whole process's.
func TestLoadClientsThatAskForHistoryAndReadNothingStayWithinTheBound(t *testing.T) {
	skipIfShort(t)
	const (
		mib             = 1024 * kib
		clients, budget = 4, 8 * mib
		writes, size    = 96, 256 * kib
		bound           = budget + budget/8 + clients*(4*mib+size)
	)
	r := rigOf(t, embedtest.Start(t), serve.ProxyConfig{}, watchstream.WithBacklogBudget(budget))
	revisions := r.fill("/k", writes, size)
	before := liveHeap()
	streams := make([]*raw, clients)
	for i := range streams {
		streams[i] = r.raw(r.ctx, r.proxy.Endpoint)
		streams[i].ask(create(&pb.WatchCreateRequest{Key: []byte("/k"), StartRevision: revisions[i]}))
	}
	r.eventually("all of them to be paused", func(s watchstream.Stats) bool {
		require.Less(t, s.BacklogPeakBytes, int64(bound))
		return s.PausedWatches == clients
	})
	r.eventually("the rest of the history to be let go", func(watchstream.Stats) bool { return liveHeap()-before < bound })

	for len(revisions) > 0 {
		for _, ev := range streams[0].recv().Events {
			require.Equal(t, revisions[0], ev.Kv.ModRevision)
			revisions = revisions[1:]
		}
	}
}

package servetest

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream"
)

// keepWriting writes key until the test ends.
func (r *rig) keepWriting(key string) {
	writing, stop := context.WithCancel(r.ctx)
	var writer sync.WaitGroup
	r.Cleanup(writer.Wait)
	r.Cleanup(stop)
	writer.Go(func() {
		for writing.Err() == nil {
			_, _ = r.cluster.Client().Put(writing, key, "")
		}
	})
}

func TestProgressIsAnsweredThoughTheBudgetIsSmallForSoManyWatches(t *testing.T) {
	r := newRig(t, watchstream.WithBacklogBudget(8*kib))
	s := r.twins("/k", 1000)
	r.keepWriting("/other")
	for range 3 {
		rev := r.put("/other", "")
		require.GreaterOrEqual(t, s.ask(progress()).Header.Revision, rev)
	}
}

func TestTheProgressRequestsOfOthersTakeNoRoomFromAClientThatIsBehind(t *testing.T) {
	const n = 100
	r := newRig(t, watchstream.WithBacklogBudget(8*1024*kib))
	behind, other := r.twins("/k", n), r.twins("/other", 1)
	// A watch from a future revision keeps its request open. The cancel shows that the request has been seen.
	behind.send(create(&pb.WatchCreateRequest{Key: []byte("/k"), StartRevision: 1000}), progress(), cancelOf(0))
	require.True(t, behind.recv().Created)
	require.True(t, behind.recv().Canceled)
	r.fill("/k", 1, 10*kib) // more than gRPC takes in, for all these watches

	backlogAfter := func(requests int) int64 {
		for range requests {
			other.ask(progress())
		}
		return r.proxy.Watcher.Stats().BacklogBytes
	}
	before := backlogAfter(3)
	require.Less(t, backlogAfter(30), 2*before)
}

package proxy

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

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

// In real time, as a writer that never rests would make virtual time crawl.
func TestProgressIsAnsweredThoughTheBudgetIsSmallForSoManyWatches(t *testing.T) {
	t.Parallel()
	r := newRig(t, watchstream.WithBacklogBudget(8*kib))
	s := r.twins("/k", 1000)
	r.keepWriting("/other")
	for range 3 {
		rev := r.put("/other", "")
		require.GreaterOrEqual(t, s.ask(progress()).Header.Revision, rev)
	}
}

func TestTheProgressRequestsOfOthersTakeNoRoomFromAClientThatIsBehind(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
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
	})
}

// holdProgress leaves a progress request of s open until the watch with the returned id is cancelled.
// Its other watches have answered.
func (s *raw) holdProgress() (id int64) {
	id = s.ask(create(&pb.WatchCreateRequest{Key: []byte("/future"), StartRevision: 1000})).WatchId
	s.send(progress())
	s.ask(create(&pb.WatchCreateRequest{StartRevision: -1})) // the refusal shows that the request has been seen
	s.twins("/other", 1).ask(progress())
	return id
}

func TestProgressThatWasHeldUpIsNotBelowAnEventSentMeanwhile(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		for range 3 {
			s := r.twins("/k", 1)
			future := s.holdProgress()
			rev := r.put("/k", "")
			require.Equal(t, rev, s.recv().Header.Revision)
			require.True(t, s.ask(cancelOf(future)).Canceled)
			require.Equal(t, rev, s.recv().Header.Revision)
		}
	})
}

func TestEachProgressRequestGetsAnAnswerNoOlderThanItself(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		for range 3 {
			s := r.twins("/k", 1)
			future := s.holdProgress()
			rev := r.put("/unwatched", "")
			s.send(progress(), progress(), cancelOf(future))
			require.True(t, s.recv().Canceled)
			s.recv() // for the request that was held up
			require.Equal(t, []int64{rev, rev}, []int64{s.recv().Header.Revision, s.recv().Header.Revision})
		}
	})
}

// progressCounter counts the progress requests that are sent on a stream.
type progressCounter struct {
	grpc.ClientStream
	n *atomic.Int64
}

func (c progressCounter) SendMsg(m any) error {
	if req, ok := m.(*pb.WatchRequest); ok && req.GetProgressRequest() != nil {
		c.n.Add(1)
	}
	return c.ClientStream.SendMsg(m)
}

// countProgress restarts the proxy, and counts the progress requests that it sends to etcd from then on.
func (r *rig) countProgress() *atomic.Int64 {
	n := new(atomic.Int64)
	count := func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		stream, err := open(ctx, desc, cc, method, opts...)
		return progressCounter{stream, n}, err
	}
	r.proxy.upstream.DialOptions = append(r.proxy.upstream.DialOptions, grpc.WithChainStreamInterceptor(count))
	r.proxy.Restart(r.ctx, func() {})
	return n
}

func TestWatchesThatOpenDuringAProgressRequestShareATurn(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		requests := r.countProgress()
		s := r.twins("/k", 1)
		future := s.holdProgress()
		before, began := requests.Load(), time.Now()
		for range 40 {
			s.ask(watchOf("/k"))
		}
		opened := time.Now()
		require.LessOrEqual(t, requests.Load()-before, opened.Sub(began).Milliseconds()+3, "a turn is a millisecond")
		require.True(t, s.ask(cancelOf(future)).Canceled)
		require.EqualValues(t, -1, s.recv().WatchId)
		require.Less(t, time.Since(opened), 20*time.Millisecond, "the answer does not wait for the backoff")
	})
}

func TestAStreamThatHadNoWatchDuringARollbackIsGivenProgress(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		snapshot, err := r.cluster.Snapshot(r.ctx)
		require.NoError(t, err)
		r.fill("/k", 5, 0)
		s := r.twins("/k", 1)
		require.True(t, s.ask(cancelOf(0)).Canceled)

		require.NoError(t, r.cluster.Restore(r.ctx, snapshot))
		id := s.ask(watchOf("/k")).WatchId
		require.Equal(t, snapshot.Revision, s.ask(progress()).Header.Revision)
		require.Equal(t, snapshot.Revision, s.ask(cancelOf(id)).Header.Revision)
	})
}

func TestACompactedWatchHoldsUpNoProgress(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		revisions := r.fill("/k", 3, 0)
		_, err := r.cluster.Compact(r.ctx)
		require.NoError(t, err)
		s := r.twins("/k", 1)
		s.ask(create(&pb.WatchCreateRequest{Key: []byte("/k"), StartRevision: revisions[0]}))
		require.NotZero(t, s.recv().CompactRevision)
		require.Equal(t, revisions[2], s.ask(progress()).Header.Revision)
	})
}

func TestPeriodicProgressReachesOnlyTheWatchThatAsksForIt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, watchstream.WithCheckpoints())
		s := r.twins("/k", 1)
		id := s.ask(create(&pb.WatchCreateRequest{Key: []byte("/k"), ProgressNotify: true})).WatchId
		for rev, reached := r.put("/unwatched", ""), int64(0); reached < rev; {
			resp := s.recv()
			require.Equal(t, id, resp.WatchId)
			reached = resp.Header.Revision
		}
	})
}

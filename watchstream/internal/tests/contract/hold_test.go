package contract

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream"
)

// pausedUpTo returns a watch that was paused in a burst of the revisions from 2 to last. Its server
// sends a catch-up as fast as the stream takes it.
func pausedUpTo(t *testing.T, last int64) (*watchstream.Watcher, clientv3.WatchChan) {
	w := scripted(t, func(s *scene) error {
		return s.answerEach(func(c *pb.WatchCreateRequest) []*pb.WatchResponse {
			if c.StartRevision < 0 {
				return refusal(rpctypes.ErrCompacted.Error())
			}
			responses := []*pb.WatchResponse{created(c.WatchId)}
			if c.StartRevision > 0 {
				responses[0].Header = header(last)
			}
			for rev := max(c.StartRevision, 2); rev <= last; rev++ {
				responses = append(responses, event(c.WatchId, rev))
			}
			return responses
		})
	}, watchstream.WithBacklogBudget(1))
	ch := w.Watch(t.Context(), "/k")
	synctest.Wait()
	require.Equal(t, 1, w.Stats().PausedWatches)
	return w, ch
}

// Each pause would have the server send the rest of the catch-up again.
func TestAConsumerThatKeepsReadingIsNotPausedAgainWhileItCatchesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const last = 40
		w, ch := pausedUpTo(t, last)
		for rev := int64(2); rev <= last; rev++ {
			time.Sleep(10 * time.Millisecond)
			expect(t, ch, rev)
		}
		require.Equal(t, uint64(1), w.Stats().Pauses)
	})
}

// Other catch-ups share its stream, and wait for as long as that does.
func TestAConsumerThatStopsWhileItCatchesUpIsSoonPausedAgainAndLosesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const last = 40
		w, ch := pausedUpTo(t, last)
		for rev := int64(2); rev <= last; rev++ {
			if rev == last/2 {
				time.Sleep(100 * time.Millisecond)
				require.Equal(t, 1, w.Stats().PausedWatches)
			}
			time.Sleep(10 * time.Millisecond)
			expect(t, ch, rev)
		}
	})
}

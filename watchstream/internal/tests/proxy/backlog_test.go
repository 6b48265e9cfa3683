package proxy

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream"
)

// twins returns a stream with n watches of key, whose ids start at 0.
func (r *rig) twins(key string, n int) *raw {
	s := r.raw(r.ctx, r.proxy.Endpoint)
	for range n {
		s.send(watchOf(key))
	}
	for range n {
		require.False(r, s.recv().Canceled)
	}
	return s
}

// The stream's sender takes the event for its first twins while the engine gives it to those of another.
func TestAnEventAboveAStreamsShareReachesAllItsTwinsWithoutAPause(t *testing.T) {
	t.Parallel()
	r := newRig(t, watchstream.WithBacklogBudget(512*kib))
	s := r.twins("/k", 4)
	r.twins("/k", 3000)
	s.ask(watchOf("/k"))
	rev := r.fill("/k", 1, 200*kib)[0]
	r.eventually("the event to wait", func(s watchstream.Stats) bool { return s.BacklogBytes > 200*kib })
	for range 5 {
		require.Equal(t, rev, s.recv().Header.Revision)
	}
	require.Zero(t, r.proxy.Watcher.Stats().Pauses)
}

// The client reads as fast as its other watch gets events, so it stays behind but within its share.
func TestAPausedWatchResumesThoughAnotherKeepsItsStreamBusy(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, watchstream.WithBacklogBudget(8*1024*kib))
		s := r.twins("/busy", 1)
		quiet := s.ask(watchOf("/quiet")).WatchId
		r.fill("/quiet", 1, 700*kib)
		r.eventually("gRPC to take it", func(s watchstream.Stats) bool { return s.BacklogPeakBytes > 700*kib && s.BacklogBytes == 0 })
		r.fill("/quiet", 1, 700*kib)
		r.fill("/busy", 4, 100*kib)
		refused := r.put("/quiet", "")
		r.eventually("the pause", func(s watchstream.Stats) bool { return s.PausedWatches == 1 })
		s.recv()
		s.recv()
		r.eventually("room for more", func(s watchstream.Stats) bool { return s.BacklogBytes < 700*kib })
		for range 50 {
			r.fill("/busy", 1, 100*kib)
			if resp := s.recv(); resp.WatchId == quiet && resp.Header.Revision == refused {
				return
			}
		}
		require.Fail(t, "the paused watch did not resume")
	})
}

// etcd answers on two streams, so some watches have been opened while they wait behind others.
func TestAStreamThatEndsAmidItsCreatesLeavesNoBacklog(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	old := r.fill("/k", 2, 0)[0]
	r.twins("/k", 1)
	for range 10 {
		s := r.twins("/k", 1)
		for i := range int64(100) {
			s.send(create(&pb.WatchCreateRequest{Key: []byte("/k"), StartRevision: i % 2 * old}))
		}
		s.recv()
		s.cancel()
	}
	r.eventually("the backlog to go", func(s watchstream.Stats) bool { return s.Watches == 1 && s.BacklogBytes == 0 })
}

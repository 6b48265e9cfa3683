package engine_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const refreshPeriod = 5 * time.Second

// The simulator checks that checkpoints follow events and never go back.

func (r *rig) watchWithCheckpoints(key string) *rigSink {
	s := r.subscribe(wire.Spec{Key: key, ProgressNotify: true}, 0)
	r.serve()
	return s
}

func TestEachRefreshGivesOneCheckpointAndNoFurtherRequest(t *testing.T) {
	run := func(checkpoints bool) (sent []wire.Request, got []int64) {
		r := newRig(t)
		r.config.RefreshPeriod = refreshPeriod
		r.config.Checkpoints = checkpoints
		sink, s := r.watchWithCheckpoints("quiet"), r.streams[0]
		for _, writes := range []int64{0, 5, 0} {
			r.revision += writes
			s.Tick(refreshPeriod)
			for requests := s.Take(nil); len(requests) > 0; requests = s.Take(nil) {
				sent = append(sent, requests...)
				for _, req := range requests {
					if s.answer(req); req.Kind == wire.Progress {
						s.progress()
					}
				}
			}
		}
		return sent, sink.checkpoints
	}
	sent, got := run(true)
	require.Equal(t, []int64{rigStart, rigStart + 5, rigStart + 5}, got)
	sentWithout, got := run(false)
	require.Empty(t, got)
	require.Equal(t, sentWithout, sent)
}

func TestCheckpointsGoOnWhileEtcdWithholdsProgress(t *testing.T) {
	r := newRig(t)
	r.config.RefreshPeriod = refreshPeriod
	r.config.SharedPrefixes = []wire.Spec{{Key: "k", End: "l"}}
	r.config.Checkpoints = true
	r.subscribe(wire.Spec{Key: "k", End: "l"}, 0)
	r.serve()
	part, s := r.watchWithCheckpoints("k/quiet"), r.streams[0]
	s.deliver(r.write("k"))
	for range 2 {
		r.write("elsewhere")
		s.Tick(refreshPeriod)
		r.serve()
	}
	require.Equal(t, []int64{rigStart + 1}, part.checkpoints, "as far as the prefix's events have shown")
}

func TestAPartOfASharedPrefixGetsItsOwnWatchOnAServerThatAllowsNoCheckpoints(t *testing.T) {
	r := newRig(t)
	r.config.RefreshPeriod = refreshPeriod
	r.config.SharedPrefixes = []wire.Spec{{Key: "k", End: "l"}}
	r.config.Checkpoints = true
	r.subscribe(wire.Spec{Key: "k", End: "l"}, 0)
	r.serve()
	r.watchWithCheckpoints("k/quiet")
	s := r.streams[0]
	require.NotContains(t, s.ids, "k/quiet")

	s.Disconnect()
	s = r.streams[1]
	s.Take(nil)
	s.refuse("mvcc: watcher range is empty") // as an old etcd answers the probe
	r.serve()
	require.Contains(t, r.streams[len(r.streams)-1].ids, "k/quiet")
}

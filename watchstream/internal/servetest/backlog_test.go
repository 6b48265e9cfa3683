package servetest

import (
	"testing"

	"github.com/stretchr/testify/require"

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

package engine_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// pause opens a watch of key, and has it refuse the next write.
func (r *rig) pause(key string) *rigSink {
	s := r.watch(key)
	s.full = true
	r.streams[0].deliver(r.write(key))
	r.serve()
	s.full = false
	return s
}

// refilling returns a watch of "k" that is about to fetch the last two revisions, and the
// catch-up stream that it is on.
func (r *rig) refilling() (*rigSink, *rigStream) {
	r.watch("keeps the live stream")
	s := r.pause("k")
	r.write("k")
	require.True(r.t, r.Resume(&s.sub))
	r.serve()
	require.Len(r.t, r.streams, 2)
	return s, r.streams[1]
}

func TestAStreamWaitsOnlyForAFullWatchThatIsCatchingUp(t *testing.T) {
	r := newRig(t)
	slow, catchUp := r.refilling()
	missed := catchUp.response(putAt("k", r.revision-1), putAt("k", r.revision))
	require.False(t, catchUp.WouldPause(missed), "it has room")
	slow.full = true
	require.True(t, catchUp.WouldPause(missed))

	slow.full = false
	catchUp.Receive(missed)
	slow.full = true
	require.False(t, catchUp.WouldPause(catchUp.response(r.write("k"))), "it has caught up")
}

func TestAStreamDoesNotWaitForAFullWatchWhileAWatchCallWaitsBehindIt(t *testing.T) {
	r := newRig(t)
	slow, catchUp := r.refilling()
	catchUp.deliver(putAt("k", r.revision-1))
	slow.full = true
	missed := catchUp.response(putAt("k", r.revision))
	require.True(t, catchUp.WouldPause(missed))

	r.subscribe(wire.Spec{Key: "replay"}, 1)
	require.NotEmpty(t, catchUp.Take(nil))
	require.False(t, catchUp.WouldPause(missed))
}

// etcd answers no progress request while a watch is catching up, so refills without end would
// keep quiet watches on the catch-up stream for ever.
func TestRefillsWaitWhileTheCatchUpStreamGetsNoProgress(t *testing.T) {
	r := newRig(t)
	r.watch("keeps the live stream")
	slow := r.pause("k")
	r.subscribe(wire.Spec{Key: "quiet"}, 1)
	r.serve()
	catchUp := r.streams[1]
	for range 50 {
		catchUp.Tick(100 * time.Millisecond)
		r.serve()
	}

	require.True(t, r.Resume(&slow.sub))
	r.serve()
	require.NotContains(t, catchUp.ids, "k")
	catchUp.progress()
	r.serve()
	require.Contains(t, catchUp.ids, "k")
}

package engine_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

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

func TestPausedTwinsShareARefillThoughAllSlotsAreTaken(t *testing.T) {
	r := newRig(t)
	r.watch("keep")
	var others, twins []*rigSink
	for i := range 64 {
		others = append(others, r.pause(fmt.Sprint("o", i)))
	}
	for range 1000 {
		w := r.subscribe(wire.Spec{Key: "k"}, 0)
		w.full = true
		twins = append(twins, w)
	}
	r.serve()
	ev := r.write("k")
	r.streams[0].deliver(ev)
	r.serve()
	for _, w := range append(others, twins...) {
		w.full = false
		r.Resume(&w.sub)
	}
	c := r.streams[1]
	creates := 0
	for queue := c.serve(); len(queue) > 0; queue = queue[1:] {
		if q := queue[0]; q.Kind == wire.Create && q.Start > 0 && q.Start < 1<<40 {
			if q.Spec.Key == "k" {
				creates++
			}
			c.send(&pb.WatchResponse{WatchId: q.ID, Events: []*mvccpb.Event{putAt(q.Spec.Key, q.Start)}})
			queue = append(queue, c.serve()...)
		}
	}
	require.Less(t, creates, 5)
}

func TestRefillsAreStartedASliceAtATime(t *testing.T) {
	r := newRig(t)
	r.watch("keep")
	var twins []*rigSink
	for range 1000 {
		w := r.subscribe(wire.Spec{Key: "k"}, 0)
		w.full = true
		twins = append(twins, w)
	}
	r.serve()
	r.streams[0].deliver(r.write("k"))
	r.subscribe(wire.Spec{Key: "quiet"}, 1)
	r.serve()
	c := r.streams[1]
	for range 50 {
		c.Tick(100 * time.Millisecond)
		r.serve()
	}
	for _, w := range twins {
		r.Resume(&w.sub)
	}
	longest, _ := r.longestStep(&r.config.Counters.Paused, c.progress)
	require.LessOrEqual(t, longest, rigSlice)
}

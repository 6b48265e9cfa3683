package engine_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

var wideRange = wire.Spec{Key: "a", End: "z"}

// idle runs every stream for a few ticks, and answers the progress that it asks for.
func (r *rig) idle() {
	for range 20 {
		for i := 0; i < len(r.streams); i++ {
			s := r.streams[i]
			s.Tick()
			for _, req := range s.Take(nil) {
				if s.answer(req); req.Kind == wire.Progress {
					s.progress()
				}
			}
		}
	}
}

func TestAWatchThatBoardsOnALeavingStreamIsHandedOver(t *testing.T) {
	r := newRig(t)
	r.config.SharedPrefixes = []wire.Spec{wideRange}
	r.subscribe(wire.Spec{Key: "k"}, 0)
	old := r.streams[0]
	old.answer(old.Take(nil)[0]) // the first probe
	prefix := old.Take(nil)[0]

	old.HandOver()
	old.Tick()
	old.answer(prefix)
	r.idle()
	require.True(t, old.stopped, "the watch is still on the stream that it was to leave")
}

func TestAHostThatLosesItsLastWatchLosesItsHeir(t *testing.T) {
	r := newRig(t)
	r.config.SharedPrefixes = []wire.Spec{wideRange}
	wide := r.subscribe(wideRange, 0)
	r.serve()
	r.watch("k")

	r.streams[0].HandOver()
	r.serve()
	r.Cancel(&wide.sub)
	r.serve()
	next := r.streams[1]
	require.False(t, next.taken[next.ids[wideRange.Key]] && !next.stopped, "a range that nobody wants flows on two streams")
}

func TestAHandOverWhoseHeirHadToResumeEndsWithTheNextRefresh(t *testing.T) {
	r := newRig(t)
	r.watch("k")
	old := r.streams[0]
	old.HandOver()
	r.serve()

	next := r.streams[1]
	next.Disconnect()
	clear(next.taken)
	old.progress() // which finds the heir without a live feed
	r.idle()
	old.Refresh()
	r.idle()
	require.True(t, old.stopped)
}

package engine_test

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// The new stream may be any distance ahead, and holds only so much for the hand-over.
func TestAHandOverLosesNothingHoweverFarTheOldStreamLags(t *testing.T) {
	for _, lag := range []int64{3, 3000} {
		r := newRig(t)
		watch := r.watch("k")
		old := r.streams[0]
		old.HandOver()
		r.serve()
		next := r.streams[1]
		for range lag {
			next.deliver(r.write("k"))
		}
		for revision := int64(rigStart + 1); !old.stopped; revision++ {
			require.LessOrEqual(t, revision, r.revision, "the hand-over never ends")
			old.deliver(putAt("k", revision))
		}
		next.deliver(r.write("k"))
		require.Equal(t, revisions(rigStart+1, r.revision), watch.got, "with a lag of %d", lag)
	}
}

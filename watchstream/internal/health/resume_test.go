package health

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAStreamLeavesASilentMemberAtOnceOnlyIfItIsKnownToResume(t *testing.T) {
	for name, test := range map[string]struct {
		outcomes []Outcome // of the reads of the past; the last one repeats
		waits    bool
	}{
		"history kept":           {[]Outcome{Answered}, false},
		"compacted":              {[]Outcome{Compacted}, true},
		"missed, then kept":      {[]Outcome{Missed, Answered}, false},
		"missed, then compacted": {[]Outcome{Missed, Compacted}, true},
		"failed, then compacted": {[]Outcome{Failed, Compacted}, true},
		"never answered":         {[]Outcome{Failed}, true},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench("a", "b")
			b.pastOutcomes = test.outcomes
			s := b.streamOnA()
			s.Oldest = 2
			b.run(timeout)
			delete(b.answers, "a")
			b.run(3 * timeout)
			require.Equal(t, test.waits, !b.ordered(Move))
			b.run(5 * timeout)
			require.True(t, b.ordered(Move), "the wait has an end")
		})
	}
}

package health

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// pausedA has a stream with an old cursor on "a", which has just stopped serving.
func pausedA(pastOutcomes ...Outcome) *bench {
	b := newBench("a", "b")
	b.pastOutcomes = pastOutcomes
	b.streamOnA().Oldest = 2
	b.run(timeout)
	delete(b.answers, "a")
	return b
}

// untilMove runs for at most d, and returns how many pings were sent about "a". They get the given
// outcomes, of which the last repeats.
func (b *bench) untilMove(d time.Duration, outcomes ...Outcome) (pings int) {
	for end := b.now + d; b.now < end && !b.ordered(Move); {
		b.run(b.Tick())
		b.pending = slices.DeleteFunc(b.pending, func(c Check) bool {
			if c.About == "" || c.Kind != Ping {
				return false
			}
			b.Answer(c, Answer{Outcome: outcomes[min(pings, len(outcomes)-1)]})
			pings++
			return true
		})
	}
	return pings
}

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
		"no leader at first":     {[]Outcome{NoLeader, Compacted}, true},
		"no permission":          {[]Outcome{Refused}, false},
		"never answered":         {[]Outcome{Failed}, true},
	} {
		t.Run(name, func(t *testing.T) {
			b := pausedA(test.outcomes...)
			b.run(3 * timeout)
			require.Equal(t, test.waits, !b.ordered(Move))
			b.run(5 * timeout)
			require.True(t, b.ordered(Move), "the wait has an end")
		})
	}
}

func TestOneAnsweredPingEarnsALongWaitWithFewQuestions(t *testing.T) {
	b := pausedA(Failed)
	require.Less(t, b.untilMove(30*timeout, Answered, Missed), 15)
	require.False(t, b.ordered(Move))
	b.untilMove(3*timeout, Missed)
	require.True(t, b.ordered(Move))
}

func TestTheWaitEndsAlthoughHomeStallsNowAndThen(t *testing.T) {
	for _, past := range []Outcome{Failed, Compacted} {
		b := pausedA(past)
		for range 3 {
			b.answers["b"] = well(1, 10)
			b.untilMove(7*timeout/2, Failed)
			delete(b.answers, "b")
			b.untilMove(2*timeout, Failed)
		}
		require.True(t, b.ordered(Move))
	}
}

func TestTheWaitBeginsOnlyOnceThereIsAHomeToAsk(t *testing.T) {
	b := newBench()
	b.Reach, b.listed, b.pastOutcomes = Streams, []string{"a", "b"}, []Outcome{Compacted}
	b.connect("a", "")
	b.connect("b", "")
	b.streamOnA().Oldest = 2
	b.run(timeout)
	delete(b.answers, "a")
	b.run(8 * timeout)
	require.Equal(t, Silent, b.route.Shunned["a"])
	b.connect("spare", "b")
	require.Equal(t, 1, b.untilMove(10*timeout, Answered))
	require.False(t, b.ordered(Move))
}

package delivery

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

const eventSize = 10 << 10

// pausedRig has 20 paused watches with equal backlogs, of which the first is the oldest. It also
// returns how many responses the first has.
func pausedRig(t *testing.T) (r *rig, responses int) {
	r = newRig(t, 200*eventSize, 20)
	for paused := 0; paused < len(r.watches); {
		for i, w := range r.watches {
			switch {
			case w.paused:
			case !r.offer(w, eventSize):
				paused++
			case i == 0:
				responses++
			}
			pass(time.Millisecond)
		}
	}
	return r, responses
}

func (r *rig) resumed() (indexes []int) {
	for i, w := range r.watches {
		if w.resumes > 0 {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

func TestTheOldestBacklogsAreResumedAheadAsFarAsThereIsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, _ := pausedRig(t)
		require.Empty(t, r.resumed())
		r.locked(func() {
			for _, w := range r.watches[16:] {
				w.close()
			}
		})
		synctest.Wait()
		require.Equal(t, []int{0, 1, 2}, r.resumed())
	})
}

func TestAWatchIsResumedAheadOnlyOnceUntilItHasBeenRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, responses := pausedRig(t)
		w := r.watches[0]
		for _, others := range [][]*testWatch{r.watches[18:], r.watches[1:18]} {
			r.locked(func() {
				for _, other := range others {
					other.close()
				}
			})
			synctest.Wait()
			require.Equal(t, 1, w.resumes)
			if !w.paused {
				responses += r.fillUp(w, eventSize)
			}
		}
		w.take(responses)
		require.Equal(t, 2, w.resumes)
		require.Zero(t, r.paused.reserved)
	})
}

func TestALoneSlowReaderIsResumedOnlyWhenItsQueueIsEmpty(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 100*eventSize, 1)
		w := r.watches[0]
		w.take(r.fillUp(w, eventSize) - 2)
		require.Zero(t, w.resumes)
		w.take(1)
		require.Equal(t, 1, w.resumes)
	})
}

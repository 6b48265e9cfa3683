package keyed_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/keyed"
)

var errDown = errors.New("down")

func ignore(string, int, error) {}

// failing returns a rig whose handler takes no time and fails if fails says so.
func failing(t *testing.T, cfg keyed.Config[int], fails func(key string, event int) bool) *rig {
	cfg.Handle = func(_ context.Context, key string, event int) error {
		if fails(key, event) {
			return errDown
		}
		return nil
	}
	if cfg.OnError == nil {
		cfg.OnError = ignore
	}
	return newRig(t, cfg)
}

func always(string, int) bool { return true }

func items(key string, events ...int) (all []keyed.Item[int]) {
	for _, event := range events {
		all = append(all, keyed.Item[int]{Key: key, Event: event})
	}
	return all
}

func TestFailingKeysDoNotStarveHealthyOnes(t *testing.T) {
	const bad, good, events = 16, 100, 50
	synctest.Test(t, func(t *testing.T) {
		var (
			cured   atomic.Bool
			mu      sync.Mutex
			handled = map[string]int{}
		)
		r := failing(t, keyed.Config[int]{MaxPending: 8, Retry: &keyed.Retry{}}, func(key string, event int) bool {
			if key[0] == 'b' && !cured.Load() {
				return true
			}
			mu.Lock()
			defer mu.Unlock()
			assert.Equal(t, handled[key], event, key)
			handled[key]++
			return false
		})
		began := time.Now()
		for event := range events {
			for k := range bad {
				r.submit(fmt.Sprint("bad", k), event)
			}
			for k := range good {
				r.submit(fmt.Sprint("good", k), event)
			}
		}
		r.after(0)
		require.Zero(t, time.Since(began), "the source waited for a retry")
		require.Equal(t, keyed.Stats{Handled: good * events, Failures: bad, Retrying: bad, Pending: bad * (events - 1)}, r.Stats())

		cured.Store(true)
		r.after(time.Second)
		require.Equal(t, keyed.Stats{Handled: (good + bad) * events, Failures: bad, Retries: bad}, r.Stats())
	})
}

func TestWaitsDoubleUpToTheCapWithJitterAndASuccessResetsThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var waits []time.Duration
		last := time.Now()
		r := failing(t, keyed.Config[int]{Retry: &keyed.Retry{MinDelay: time.Second, MaxDelay: 4 * time.Second}}, func(string, int) bool {
			waits, last = append(waits, time.Since(last)), time.Now()
			return len(waits) != 6 && len(waits) != 8
		})
		r.submit("a", 1, 2)
		require.Equal(t, []string{"a1", "a1", "a1", "a1", "a1", "a1", "a2", "a2"}, r.after(time.Hour))
		for i, most := range []time.Duration{0, 1, 2, 4, 4, 4, 0, 1} {
			require.LessOrEqual(t, waits[i], most*time.Second, "wait %d", i)
			require.GreaterOrEqual(t, waits[i], most*time.Second/2, "wait %d", i)
		}
		require.False(t, waits[3] == waits[4] && waits[4] == waits[5], "no jitter")
	})
}

func TestGivingUpIsReportedAndTheKeyMovesOn(t *testing.T) {
	for reason, c := range map[string]struct {
		fail func() error
		want []string
	}{
		"at attempt 3, as Retry.MaxAttempts allows no more: down": {func() error { return errDown }, []string{"a1", "a1", "a1", "a2", "a2", "a2"}},
		"handler panicked: down":                                  {func() error { panic(errDown) }, []string{"a1", "a1", "a1", "a2", "a2", "a2"}},
		"at attempt 1, as the error is permanent: x: down":        {func() error { return fmt.Errorf("x: %w", keyed.Permanent(errDown)) }, []string{"a1", "a2"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			var gaveUp []int
			r := newRig(t, keyed.Config[int]{
				Retry:  &keyed.Retry{MaxAttempts: 3},
				Handle: func(context.Context, string, int) error { return c.fail() },
				OnError: func(_ string, event int, err error) {
					assert.ErrorIs(t, err, errDown)
					if errors.Is(err, keyed.ErrGaveUp) {
						assert.ErrorContains(t, err, reason)
						gaveUp = append(gaveUp, event)
					}
				},
			})
			r.submit("a", 1, 2)
			require.Equal(t, c.want, r.after(time.Hour))
			require.Equal(t, []int{1, 2}, gaveUp)
			require.EqualValues(t, 2, r.Stats().GaveUp)
		})
	}
	require.NoError(t, keyed.Permanent(nil))
}

func TestAFullBacklogGivesUpTheOldestEventsAndHoldsUpNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var gaveUp []int
		r := failing(t, keyed.Config[int]{MaxPending: 1, Retry: &keyed.Retry{MaxBacklog: 2}, OnError: func(_ string, event int, err error) {
			if errors.Is(err, keyed.ErrGaveUp) {
				gaveUp = append(gaveUp, event)
			}
		}}, func(key string, _ int) bool { return key == "a" })
		began := time.Now()
		r.submit("a", 1, 2, 3, 4, 5, 6)
		r.submit("b", 1)
		require.Contains(t, r.after(0), "b1")
		require.Zero(t, time.Since(began))
		require.Equal(t, []int{1, 2, 3}, gaveUp)

		left, _ := r.Stop(t.Context())
		require.Equal(t, keyed.Leftovers[int]{Retrying: items("a", 4), Pending: items("a", 5, 6)}, left)
	})
}

func TestUnderAWindowALaterEventReplacesAFailedOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := failing(t, keyed.Config[int]{Window: time.Second, Retry: &keyed.Retry{MinDelay: time.Hour}},
			func(_ string, event int) bool { return event == 1 })
		r.submit("a", 1)
		require.Equal(t, []string{"a1"}, r.after(time.Minute))
		r.submit("a", 2)
		require.Equal(t, []string{"a1", "a2"}, r.after(time.Second))
		require.Len(t, r.after(2*time.Hour), 2)
		require.Equal(t, keyed.Stats{Handled: 1, Failures: 1, Replaced: 1}, r.Stats())
	})
}

func TestStopTriesOnceMoreAndReturnsWhatStillFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var cured atomic.Bool
		r := failing(t, keyed.Config[int]{Retry: &keyed.Retry{MinDelay: time.Hour}},
			func(key string, _ int) bool { return key == "a" || !cured.Load() })
		r.submit("a", 1, 2)
		r.submit("b", 1, 2)
		r.after(0)
		cured.Store(true)

		began := time.Now()
		left, err := r.Stop(t.Context())
		require.Zero(t, time.Since(began))
		require.EqualError(t, err, "keyed: stopped with 1 to be retried, 0 running and 1 pending: the handler is still failing")
		require.Equal(t, keyed.Leftovers[int]{Retrying: items("a", 1), Pending: items("a", 2)}, left)
		require.ElementsMatch(t, []string{"a1", "a1", "b1", "b1", "b2"}, r.after(2*time.Hour))
	})
}

func TestChangingRetryAfterNewChangesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		retry := &keyed.Retry{MaxAttempts: 2}
		r := failing(t, keyed.Config[int]{Retry: retry}, always)
		require.Equal(t, keyed.Retry{MaxAttempts: 2}, *retry)
		retry.MaxAttempts = 5
		r.submit("a", 1)
		require.Len(t, r.after(time.Hour), 2)
	})
}

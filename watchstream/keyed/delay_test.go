package keyed_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/keyed"
)

func (r *rig) submitAfter(delay time.Duration, key string, events ...int) {
	for _, event := range events {
		assert.NoError(r.t, r.SubmitAfter(key, event, delay))
	}
}

func TestDelayedEventsJoinTheQueueWhenDueAndHoldUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, keyed.Config[int]{MaxPending: 1})
		r.submitAfter(time.Hour, "a", 3, 4, 5, 6)
		r.submitAfter(time.Minute, "a", 2)
		r.submit("a", 1)
		require.Equal(t, []string{"a1"}, r.after(time.Minute-1))
		require.Equal(t, keyed.Stats{Handled: 1, Delayed: 5}, r.Stats())
		require.Equal(t, []string{"a1", "a2"}, r.after(1))
		r.after(59 * time.Minute)
		require.Equal(t, keyed.Stats{Handled: 2, Running: 1, Pending: 1, Delayed: 2, Blocked: 2}, r.Stats())
		require.Equal(t, []string{"a1", "a2", "a3", "a4", "a5", "a6"}, r.after(time.Hour))
		require.ErrorContains(t, r.SubmitAfter("a", 7, -time.Second), "the delay is -1s")
	})
}

func TestUnderAWindowALaterEventReplacesADelayedOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, keyed.Config[int]{Window: time.Second})
		r.submitAfter(time.Minute, "a", 1, 2)
		r.submitAfter(time.Minute, "b", 1)
		r.submit("b", 2)
		require.Equal(t, []string{"b2", "a2"}, r.after(time.Hour))
		require.Equal(t, keyed.Stats{Handled: 2, Replaced: 2}, r.Stats())
	})
}

func TestAnEventThatItsHandlerDelaysDoesNotReplaceANewerOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var r *rig
		r = newRig(t, keyed.Config[int]{Window: time.Minute, Handle: func(_ context.Context, key string, event int) error {
			if r.Stats().Handled == 0 {
				r.submit(key, 2)
				r.submitAfter(time.Second, key, event)
			}
			return nil
		}})
		r.submit("a", 1)
		require.Equal(t, []string{"a1", "a2", "a1"}, r.after(time.Hour))
	})
}

func TestStopReturnsDelayedEventsWithoutWaitingForThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, keyed.Config[int]{MaxPending: 1})
		r.submitAfter(time.Hour, "b", 4)
		r.submitAfter(0, "b", 1, 2, 3)
		r.submitAfter(time.Hour, "a", 1)
		r.after(0)

		left, err := r.Stop(t.Context())
		require.NoError(t, err)
		require.Equal(t, keyed.Leftovers[int]{Delayed: append(items("a", 1), items("b", 3, 4)...)}, left)
		require.ErrorIs(t, r.SubmitAfter("a", 2, 0), keyed.ErrStopped)
		require.Equal(t, []string{"b1", "b2"}, r.after(2*time.Hour))
		require.Equal(t, keyed.Stats{Handled: 2}, r.Stats())
	})
}

func TestAnEventThatItsHandlerDelaysDoesNotReplaceANewerOneThatFailed(t *testing.T) {
	for _, delay := range []time.Duration{0, time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			var r *rig
			cfg := keyed.Config[int]{Window: time.Second, Retry: &keyed.Retry{MinDelay: time.Hour}}
			r = failing(t, cfg, func(key string, event int) bool {
				stats := r.Stats()
				if stats.Handled == 0 {
					r.submit(key, 2)
					r.submitAfter(delay, key, event)
				}
				return event == 2 && stats.Failures == 0
			})
			r.submit("a", 1)
			assert.Equal(t, []string{"a1", "a2", "a2", "a1"}, r.after(2*time.Hour), "delayed by %v", delay)
		})
	}
}

func TestUnderAWindowAnEventDelayedAfterAFailureReplacesTheFailedOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := failing(t, keyed.Config[int]{Window: time.Second, Retry: &keyed.Retry{MinDelay: time.Hour}},
			func(_ string, event int) bool { return event == 1 })
		r.submit("a", 1)
		r.after(time.Minute)
		r.submitAfter(0, "a", 2)
		require.Equal(t, []string{"a1", "a2"}, r.after(0))
		require.Equal(t, keyed.Stats{Handled: 1, Failures: 1, Replaced: 1}, r.Stats())
	})
}

func TestUnderAWindowDueEventsOfABusyKeyDoNotPileUp(t *testing.T) {
	for name, c := range map[string]struct {
		maxPending int
		want       []string
	}{
		"with room":    {100, []string{"a0", "b0", "a1", "a50"}},
		"without room": {1, []string{"a0", "b0", "a50"}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				r := newRig(t, keyed.Config[int]{Window: time.Millisecond, Concurrency: 1, MaxPending: c.maxPending})
				r.submit("a", 0)
				r.after(time.Millisecond)
				r.submit("b", 0)
				for event := 1; event <= 50; event++ {
					r.submitAfter(0, "a", event)
					r.after(time.Millisecond)
				}
				assert.Equal(t, c.want, r.after(time.Hour))
				assert.Equal(t, keyed.Stats{Handled: uint64(len(c.want)), Replaced: uint64(52 - len(c.want))}, r.Stats())
			})
		})
	}
}

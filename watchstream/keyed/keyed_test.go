package keyed_test

// Time in these tests is a synctest bubble's: it passes only when every
// goroutine is blocked, so sleeps are exact and cost nothing.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/keyed"
)

// rig is a Dispatcher whose handler notes each event as "a1" and then takes a second.
type rig struct {
	*keyed.Dispatcher[int]
	t       *testing.T
	mu      sync.Mutex
	started []string
}

func newRig(t *testing.T, cfg keyed.Config[int]) *rig {
	r := &rig{t: t}
	then := cfg.Handle
	cfg.Handle = func(ctx context.Context, key string, event int) error {
		r.mu.Lock()
		r.started = append(r.started, fmt.Sprint(key, event))
		r.mu.Unlock()
		if then != nil {
			return then(ctx, key, event)
		}
		time.Sleep(time.Second)
		return nil
	}
	var err error
	r.Dispatcher, err = keyed.New(cfg)
	require.NoError(t, err)
	return r
}

func (r *rig) submit(key string, events ...int) {
	for _, event := range events {
		assert.NoError(r.t, r.Submit(r.t.Context(), key, event))
	}
}

// after returns the events whose handlers have started once d has passed.
func (r *rig) after(d time.Duration) []string {
	time.Sleep(d)
	synctest.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.started)
}

func drain[E any](tb testing.TB, d *keyed.Dispatcher[E]) {
	tb.Helper()
	left, err := d.Stop(tb.Context())
	require.NoError(tb, err)
	require.Zero(tb, left)
}

func TestEachKeyIsHandledInOrderUnderContention(t *testing.T) {
	const producers, keysEach, events = 4, 5, 300
	// Unsynchronised, so the race detector also checks that a key's handlers never overlap.
	next := map[string]*int{}
	for k := range producers * keysEach {
		next[fmt.Sprint(k)] = new(int)
	}
	d, err := keyed.New(keyed.Config[int]{Concurrency: 3, MaxPending: 7, Handle: func(_ context.Context, key string, event int) error {
		assert.Equal(t, *next[key], event)
		runtime.Gosched()
		*next[key]++
		return nil
	}})
	require.NoError(t, err)
	var wg sync.WaitGroup
	for p := range producers {
		wg.Go(func() {
			for i := range events * keysEach {
				assert.NoError(t, d.Submit(t.Context(), fmt.Sprint(p*keysEach+i%keysEach), i/keysEach))
			}
		})
	}
	wg.Wait()
	drain(t, d)
	for key, n := range next {
		require.Equal(t, events, *n, "key %s", key)
	}
}

func TestKeysRunInParallelUpToTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, keyed.Config[int]{Concurrency: 3})
		for _, key := range []string{"a", "b", "c", "d"} {
			r.submit(key, 1, 2)
		}
		require.ElementsMatch(t, []string{"a1", "b1", "c1"}, r.after(0))
		require.Len(t, r.after(time.Second), 6)
		drain(t, r.Dispatcher)
	})
}

func TestKeysTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, keyed.Config[int]{Concurrency: 1})
		r.submit("a", 1, 2, 3, 4)
		r.submit("b", 1, 2)
		r.submit("c", 1)
		require.Equal(t, []string{"a1", "b1", "c1", "a2", "b2", "a3", "a4"}, r.after(time.Hour))
	})
}

func TestAWindowCollapsesABurstToItsLatestEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, keyed.Config[int]{Window: 100 * time.Millisecond, MaxPending: 1})
		r.submit("a", 1, 2)
		require.Empty(t, r.after(99*time.Millisecond))
		r.submit("a", 3)
		require.Equal(t, []string{"a3"}, r.after(time.Millisecond), "a later event does not extend the window")

		r.submit("a", 4)
		require.Len(t, r.after(500*time.Millisecond), 1, "the window is over, but a3 is still running")
		r.submit("a", 5)
		require.Equal(t, []string{"a3", "a5"}, r.after(500*time.Millisecond))

		r.after(950 * time.Millisecond)
		r.submit("a", 6)
		require.Len(t, r.after(99*time.Millisecond), 2, "a5 is done, but the window is not over")
		require.Equal(t, []string{"a3", "a5", "a6"}, r.after(time.Hour))
	})
}

func TestTheBoundPushesBackAndDropsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, keyed.Config[int]{MaxPending: 2})
		var accepted atomic.Int64
		go func() {
			for i := range 5 {
				r.submit("a", i)
				accepted.Add(1)
			}
		}()
		r.after(0)
		require.EqualValues(t, 3, accepted.Load(), "one running and two pending")
		r.after(time.Second)
		require.EqualValues(t, 4, accepted.Load())
		require.Equal(t, []string{"a0", "a1", "a2", "a3", "a4"}, r.after(time.Hour))
	})
}

func TestBlockedCallersAreServedInOrderAndMayWithdraw(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, keyed.Config[int]{MaxPending: 1})
		r.submit("a", 1, 2)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		go func() { assert.ErrorIs(t, r.Submit(ctx, "a", 3), context.DeadlineExceeded) }()
		for event := 4; event <= 6; event++ {
			synctest.Wait()
			go r.submit("a", event)
		}
		require.Equal(t, []string{"a1", "a2", "a4", "a5", "a6"}, r.after(time.Hour))
	})
}

func TestAFailingHandlerIsReportedAndCostsNoOtherEvent(t *testing.T) {
	errBoom := errors.New("boom")
	for name, fail := range map[string]func() error{
		"error":  func() error { return errBoom },
		"panic":  func() error { panic(errBoom) },
		"Goexit": func() error { runtime.Goexit(); return nil },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var failed []keyed.Item[int]
				var reported error
				r := newRig(t, keyed.Config[int]{
					Concurrency: 1,
					Handle: func(_ context.Context, key string, event int) error {
						if time.Sleep(time.Second); key == "a" && event == 1 {
							return fail()
						}
						return nil
					},
					OnError: func(key string, event int, err error) {
						failed, reported = append(failed, keyed.Item[int]{Key: key, Event: event}), err
					},
				})
				r.submit("a", 1, 2)
				r.submit("b", 1)
				drain(t, r.Dispatcher)

				require.Equal(t, []string{"a1", "b1", "a2"}, r.after(0))
				require.Equal(t, []keyed.Item[int]{{Key: "a", Event: 1}}, failed)
				require.Equal(t, name != "Goexit", errors.Is(reported, errBoom))
				p, isPanic := errors.AsType[*keyed.PanicError](reported)
				require.Equal(t, name != "error", isPanic)
				if isPanic {
					require.Contains(t, string(p.Stack), "keyed_test.go")
				}
			})
		})
	}
}

func TestErrorsAreLoggedByDefaultWithoutTheEvent(t *testing.T) {
	var log bytes.Buffer
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.NewTextHandler(&log, nil)))
	d, err := keyed.New(keyed.Config[string]{Handle: func(context.Context, string, string) error { return errors.New("boom") }})
	require.NoError(t, err)
	require.NoError(t, d.Submit(t.Context(), "a\nb", "secret"))
	drain(t, d)
	require.Contains(t, log.String(), `key="a\nb" error=boom`)
	require.NotContains(t, log.String(), "secret")
}

func TestStopDrainsWithoutWaitingForWindows(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, keyed.Config[int]{Window: time.Hour})
		r.submit("a", 1, 2)
		r.submit("b", 1)
		began := time.Now()
		drain(t, r.Dispatcher)
		require.Equal(t, time.Second, time.Since(began))
		require.ElementsMatch(t, []string{"a2", "b1"}, r.after(2*time.Hour))
		require.ErrorIs(t, r.Submit(t.Context(), "a", 3), keyed.ErrStopped)
		drain(t, r.Dispatcher)
	})
}

func TestStopSaysWhatWasLeftAtItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var cancelled atomic.Bool
		r := newRig(t, keyed.Config[int]{Concurrency: 1, MaxPending: 4, Handle: func(ctx context.Context, _ string, _ int) error {
			time.Sleep(time.Second) // deaf to ctx
			cancelled.Store(ctx.Err() != nil)
			return nil
		}})
		r.submit("a", 1, 2, 3)
		r.submit("b", 1, 2)
		go func() { assert.ErrorIs(t, r.Submit(t.Context(), "c", 1), keyed.ErrStopped) }()
		synctest.Wait()

		ctx, cancel := context.WithTimeout(t.Context(), 1500*time.Millisecond)
		defer cancel()
		began := time.Now()
		left, err := r.Stop(ctx)

		require.Equal(t, 1500*time.Millisecond, time.Since(began))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "1 running and 3 pending")
		require.Equal(t, keyed.Leftovers[int]{
			Running: []keyed.Item[int]{{Key: "b", Event: 1}},
			Pending: []keyed.Item[int]{{Key: "a", Event: 2}, {Key: "a", Event: 3}, {Key: "b", Event: 2}},
		}, left)
		require.Equal(t, []string{"a1", "b1"}, r.after(time.Hour))
		require.True(t, cancelled.Load())

		again, errAgain := r.Stop(t.Context())
		require.Equal(t, left, again)
		require.Equal(t, err, errAgain)
	})
}

func TestNewNamesWhatIsWrongWithItsConfig(t *testing.T) {
	handle := func(context.Context, string, int) error { return nil }
	for want, cfg := range map[string]keyed.Config[int]{
		"Handle is nil":      {},
		"Concurrency is -1":  {Handle: handle, Concurrency: -1},
		"MaxPending is -1":   {Handle: handle, MaxPending: -1},
		"Window is -1s":      {Handle: handle, Window: -time.Second},
		"MinDelay is -1s":    {Handle: handle, Retry: &keyed.Retry{MinDelay: -time.Second}},
		"MaxDelay is -1s":    {Handle: handle, Retry: &keyed.Retry{MaxDelay: -time.Second}},
		"less than MinDelay": {Handle: handle, Retry: &keyed.Retry{MinDelay: 2, MaxDelay: 1}},
		"MaxAttempts is -1":  {Handle: handle, Retry: &keyed.Retry{MaxAttempts: -1}},
		"MaxBacklog is -1":   {Handle: handle, Retry: &keyed.Retry{MaxBacklog: -1}},
	} {
		_, err := keyed.New(cfg)
		require.ErrorContains(t, err, want)
	}
}

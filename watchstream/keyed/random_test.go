package keyed

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEveryEventIsAccountedForUnderRandomUse(t *testing.T) {
	for seed := range uint64(300) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { useAtRandom(t, seed) })
		})
	}
}

// useAtRandom numbers the events of Submit 1, 2, 3 and so on, and those of SubmitAfter below zero.
func useAtRandom(t *testing.T, seed uint64) {
	var (
		mu      sync.Mutex // guards all that handlers use
		source  = rand.New(rand.NewPCG(seed, 0))
		settled = map[int]bool{}
		latest  = map[string]int{}
		busy    = map[string]bool{}
	)
	draw := func(n int) int {
		mu.Lock()
		defer mu.Unlock()
		return source.IntN(n)
	}
	span := func(n int) time.Duration { return time.Duration(draw(n)) * time.Second }
	settle := func(event int) {
		mu.Lock()
		defer mu.Unlock()
		assert.False(t, settled[event], "event %d ended twice", event)
		settled[event] = true
	}
	setBusy := func(key string, event int, to bool) {
		mu.Lock()
		defer mu.Unlock()
		assert.NotEqual(t, to, busy[key], "two handlers for key %s", key)
		busy[key] = to
		if event > 0 {
			assert.GreaterOrEqual(t, event, latest[key], "out of order")
			latest[key] = event
		}
	}
	cfg := Config[int]{
		Concurrency: 1 + draw(3),
		MaxPending:  1 + draw(4),
		Window:      span(2),
		Retry:       &Retry{MinDelay: 1 + span(4), MaxAttempts: draw(4), MaxBacklog: 1 + draw(6)},
		Handle: func(_ context.Context, key string, event int) error {
			setBusy(key, event, true)
			defer setBusy(key, event, false)
			if time.Sleep(span(2)); draw(2) == 0 {
				return errors.New("down")
			}
			settle(event)
			return nil
		},
		OnError: func(_ string, event int, err error) {
			if time.Sleep(span(2)); errors.Is(err, ErrGaveUp) {
				settle(event)
			}
		},
	}
	d, err := New(cfg)
	require.NoError(t, err)
	const events = 60
	for event := 1; event <= events; event++ {
		if key := fmt.Sprint(draw(4)); draw(4) == 0 {
			require.NoError(t, d.SubmitAfter(key, -event, span(6)))
		} else {
			require.NoError(t, d.Submit(t.Context(), key, event))
		}
		time.Sleep(span(2))
	}
	if draw(2) == 0 {
		time.Sleep(24 * time.Hour)
		synctest.Wait()
		require.Zero(t, d.lanes.Len())
	}
	ctx, cancel := context.WithTimeout(t.Context(), span(8))
	defer cancel()
	left, _ := d.Stop(ctx)
	time.Sleep(time.Hour)
	synctest.Wait()

	for _, item := range slices.Concat(left.Retrying, left.Pending, left.Delayed) {
		settle(item.Event)
	}
	stats := d.Stats()
	for _, item := range left.Running {
		settled[item.Event] = true
	}
	require.Equal(t, events, len(settled)+int(stats.Replaced))
	require.Equal(t, []int{0, 0, 0, 0, 0}, []int{stats.Pending, stats.Running, stats.Retrying, stats.Delayed, stats.Blocked})
	require.Zero(t, d.lanes.Len())
}

package keyed

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// interruptingLock runs interrupt right after its nth release.
type interruptingLock struct {
	sync.Mutex
	n         atomic.Int64
	interrupt func()
}

func (l *interruptingLock) Unlock() {
	hit := l.n.Add(-1) == 0
	l.Mutex.Unlock()
	if hit {
		l.interrupt()
	}
}

// kopf lost an event that arrived after a worker had found its queue empty and
// before it had retired. Any such gap begins with a release of the lock, so this
// submits a second event at each release in turn.
func TestAnEventThatArrivesAsItsWorkerRetiresIsHandled(t *testing.T) {
	for _, window := range []time.Duration{0, time.Second} {
		for _, key := range []string{"same", "other"} {
			t.Run(fmt.Sprintf("window %v, %s key", window, key), func(t *testing.T) {
				release := int64(1)
				for interruptAt(t, release, window, key) {
					release++
				}
				require.Greater(t, release, int64(3), "submitting, starting and retiring each release the lock")
			})
		}
	}
}

func interruptAt(t *testing.T, release int64, window time.Duration, key string) (reached bool) {
	synctest.Test(t, func(t *testing.T) {
		var handled, submitted atomic.Bool
		d, err := New(Config[string]{Concurrency: 1, Window: window, Handle: func(_ context.Context, _, event string) error {
			if event == "second" {
				handled.Store(true)
			}
			return nil
		}})
		require.NoError(t, err)
		lock := &interruptingLock{interrupt: func() { submitted.Store(d.Submit(t.Context(), key, "second") == nil) }}
		lock.n.Store(release)
		d.mu = lock

		require.NoError(t, d.Submit(t.Context(), "same", "first"))
		time.Sleep(time.Hour) // of the bubble's time, which passes once all is idle

		reached = lock.n.Load() <= 0
		require.Equal(t, reached, submitted.Load())
		require.Equal(t, reached, handled.Load(), "the event submitted at release %d", release)
	})
	return reached
}

func TestIdleKeysLeaveNothingBehind(t *testing.T) {
	// The bubble fails if a goroutine remains, though Stop is never called.
	synctest.Test(t, func(t *testing.T) {
		const keys = 2000
		gate := make(chan struct{})
		d, err := New(Config[int]{Handle: func(context.Context, string, int) error {
			<-gate
			return nil
		}})
		require.NoError(t, err)
		for i := range keys {
			require.NoError(t, d.Submit(t.Context(), fmt.Sprint(i), i))
		}
		synctest.Wait()
		require.Equal(t, keys, d.lanes.Room())

		close(gate)
		synctest.Wait()

		require.Zero(t, d.lanes.Len())
		require.LessOrEqual(t, d.lanes.Room(), 64, "the large map is still held")
		require.Zero(t, d.workers)
		require.Zero(t, d.pending)
	})
}

package core

import (
	"context"
	"reflect"
	"slices"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// unconnected is a Watcher whose watches the server never hears of, so that the test can play the
// engine's part. It must be used in a synctest bubble.
type unconnected struct {
	*Watcher
	watches  []*watch
	channels []clientv3.WatchChan
}

type noRouter struct{ route.Router }

func (noRouter) Close() {}

// newUnconnected makes a watch for each context.
func newUnconnected(t *testing.T, contexts []context.Context) *unconnected {
	u := &unconnected{Watcher: NewWatcher(Settings{Config: Config{Router: noRouter{}, Reporter: report.New(zap.NewNop(), nil)}})}
	t.Cleanup(u.Close)
	for _, ctx := range contexts {
		wt := new(watch) // the engine takes its subscriber for one that has ended
		u.watches, u.channels = append(u.watches, wt), append(u.channels, wt.channel.Make())
		u.mu.Lock()
		newScope := u.enter(ctx.Done(), wt)
		u.mu.Unlock()
		if newScope {
			wt.scope.arm(ctx)
		}
	}
	return u
}

// each calls do for the watches that are left, and releases the mutex after each slice.
func (u *unconnected) each(do func(*watch)) {
	for some := range slices.Chunk(u.watches, slice) {
		u.mu.Lock()
		for _, wt := range some {
			if wt.Linked() {
				do(wt)
			}
		}
		u.mu.Unlock()
	}
}

func (u *unconnected) write(revision int64) {
	b := &batch.Batch{Events: []*mvccpb.Event{{Kv: &mvccpb.KeyValue{ModRevision: revision}}}}
	u.each(func(wt *watch) { wt.Deliver(b, 0) })
}

func (u *unconnected) fail() {
	u.each(func(wt *watch) { wt.End(engine.Ending{CompactRevision: 1, Spec: &wire.Spec{Key: "k"}}) })
}

func sameContext(ctx context.Context, n int) []context.Context {
	return slices.Repeat([]context.Context{ctx}, n)
}

// readAll reads ch to its end. It returns the revision of each event, and 0 for an error.
func readAll(ch clientv3.WatchChan) (got []int64) {
	for r := range ch {
		for _, ev := range r.Events {
			got = append(got, ev.Kv.ModRevision)
		}
		if r.Err() != nil {
			got = append(got, 0)
		}
	}
	return got
}

func TestALargeFanOutKeepsEachWatchInOrderWhileOthersAreCancelled(t *testing.T) {
	const twins, writes, cancelsPerWrite = 3*slice + 7, 40, 8
	synctest.Test(t, func(t *testing.T) {
		contexts := sameContext(t.Context(), twins)
		cancels := make([]context.CancelFunc, writes*cancelsPerWrite)
		for i := range cancels {
			contexts[i], cancels[i] = context.WithCancel(t.Context())
		}
		u := newUnconnected(t, contexts)
		got := make([][]int64, twins)
		var consumers sync.WaitGroup
		for i, ch := range u.channels {
			consumers.Go(func() { got[i] = readAll(ch) })
		}

		var want []int64
		for i := range int64(writes) {
			for _, cancel := range cancels[i*cancelsPerWrite:][:cancelsPerWrite] {
				cancel() // which takes effect on another goroutine
			}
			u.write(i + 1)
			want = append(want, i+1)
		}
		u.fail()
		consumers.Wait()

		for i := range got {
			if i >= len(cancels) {
				require.Equal(t, append(want, 0), got[i], "every event, and then the error")
			} else if len(got[i]) > 0 {
				require.Equal(t, want[:min(len(got[i]), writes)], got[i], "the first events, and no error")
			}
		}
		u.Close()
		require.Zero(t, u.Backlogs().Bytes)
		require.Zero(t, u.scopes.Len())
	})
}

func TestCancellingManyWatchesReleasesTheMutexAfterEachSlice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := newUnconnected(t, sameContext(t.Context(), 2*slice+1))
		scopes := u.scopes.Values()
		for _, left := range []int{slice + 1, 1, 0} {
			scopes, _ = u.cancelSlice(scopes, nil)
			require.Len(t, slices.Collect(u.Watches()), left)
		}
	})
}

func TestAFailedWatchKeepsItsKeyWhileItsBacklogWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		u := newUnconnected(t, sameContext(t.Context(), 1))
		u.write(1)
		u.fail()
		synctest.Wait()
		require.Equal(t, engine.Status{Spec: wire.Spec{Key: "k"}, Stage: engine.Ended}, slices.Collect(u.Watches())[0].Status)
	})
}

func TestWatchesYieldsEachSurvivorOnceWhileOthersAreCancelled(t *testing.T) {
	const survivors, doomed = slice + 3, 3 * slice // enough for the table of scopes to shrink
	for _, ownContexts := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			contexts := append(sameContext(t.Context(), survivors), sameContext(ctx, doomed)...)
			for i := survivors; ownContexts && i < len(contexts); i++ {
				var stop context.CancelFunc
				contexts[i], stop = context.WithCancel(ctx)
				defer stop()
			}
			u := newUnconnected(t, contexts)
			u.write(1)
			for _, ch := range u.channels[survivors:] { // which leaves the survivors marked by an unread event
				<-ch
			}
			synctest.Wait()
			marked, others := 0, 0
			for st := range u.Watches() {
				cancel()
				synctest.Wait() // which would never return if the mutex were held
				marked, others = marked+st.Events, others+1-st.Events
			}
			require.Equal(t, survivors, marked)
			require.LessOrEqual(t, others, slice, "it had looked at more than a slice")
			for range u.Watches() {
				break
			}
			require.Zero(t, u.walks)
		})
	}
}

// Each of these fills one of the allocator's size classes.
func TestWhatEveryWatchAndResponseCostsHasNotGrown(t *testing.T) {
	require.LessOrEqual(t, int(reflect.TypeFor[watch]().Size()), 128)
	require.LessOrEqual(t, int(reflect.TypeFor[scope]().Size()), 32)
	require.LessOrEqual(t, int(reflect.TypeFor[batch.Batch]().Size()), 112)
}

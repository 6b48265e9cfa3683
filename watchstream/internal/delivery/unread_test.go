package delivery

import (
	"context"
	"reflect"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// put sends n responses of one event each, and waits until they have gone as far as they can.
func (f *fanOut) put(n int) {
	for range n {
		f.locked(func() { f.write(1) })
	}
	synctest.Wait()
}

// pass lets the bubble's clock run.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func take(ch clientv3.WatchChan, responses int) {
	for range responses {
		<-ch
	}
	synctest.Wait()
}

func TestTheAgeIsThatOfTheOldestResponseLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFanOut(t, 0, sameContext(t, 1))
		for range 3 {
			f.put(1)
			pass(time.Second)
		}
		for left := 3; left >= 0; left-- {
			st, age := slices.Collect(f.Watches())[0], time.Duration(left)*time.Second
			require.Equal(t, left, st.Events)
			require.Equal(t, age, st.Age)
			require.Equal(t, left > 0, st.Bytes > 0)
			require.Equal(t, age, f.OldestUnread())
			require.Equal(t, f.revision, st.Revision)
			take(f.channels[0], min(left, 1))
		}
	})
}

func TestANoticeOfCreationCountsAsUnread(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := &testOwner{shared: new(post)}
		o.shared.register.epoch = time.Now()
		ch := o.mailbox.open()
		o.mailbox.putCreated(o, wire.Header{Revision: 7})
		pass(time.Second)
		require.Equal(t, time.Second, o.shared.register.oldest())
		require.True(t, (<-ch).Created)
		require.Zero(t, o.shared.register.oldest())
		require.Zero(t, o.shared.budget.used.Load())
	})
}

func TestAWatchThatIsLeftUnreadIsLoggedOncePerEpisode(t *testing.T) {
	for _, events := range []int{1, 1000} {
		synctest.Test(t, func(t *testing.T) {
			f := newFanOut(t, 0, sameContext(t, 5))
			for _, ch := range f.channels[1:] {
				go readAll(ch)
			}
			for range 2 {
				f.put(events)
				pass(overdueAfter - time.Second)
				require.Empty(t, f.logs.All())
				pass(time.Hour)
				lines := f.logs.TakeAll()
				require.Len(t, lines, 1)
				require.Equal(t, map[string]any{
					"key": "k", "oldest-unread": overdueAfter, "unread-events": int64(events), "other-watches": int64(0),
				}, lines[0].ContextMap())

				take(f.channels[0], events)
				pass(2 * patrolPeriod)
				f.register.mu.Lock()
				require.Nil(t, f.register.timer, "with nothing unread, nothing runs")
				f.register.mu.Unlock()
			}
		})
	}
}

func TestAConsumerThatHoversAroundTheLimitIsLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFanOut(t, 0, sameContext(t, 1))
		f.put(1)
		for range 10 {
			pass(overdueAfter * 2 / 3)
			f.put(1)
			pass(overdueAfter * 2 / 3)
			take(f.channels[0], 1)
		}
		require.Equal(t, 1, f.logs.Len())
	})
}

func TestManyUnreadWatchesGetOneLine(t *testing.T) {
	const twins = 2000
	synctest.Test(t, func(t *testing.T) {
		f := newFanOut(t, 0, sameContext(t, twins))
		f.put(1)
		pass(10 * overdueAfter)
		require.Equal(t, 1, f.logs.Len())
		require.Equal(t, int64(twins-1), f.logs.All()[0].ContextMap()["other-watches"])
	})
}

func TestAFailedWatchKeepsItsKeyWhileItsBacklogWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFanOut(t, 0, sameContext(t, 1))
		f.put(2)
		f.locked(func() { f.receive(&pb.WatchResponse{WatchId: f.id, Canceled: true}) })
		pass(2 * overdueAfter)
		st := slices.Collect(f.Watches())[0]
		require.Equal(t, engine.Status{Spec: wire.Spec{Key: "k"}, Stage: engine.Ended, Revision: f.revision}, st.Status)
		require.Equal(t, "k", f.logs.All()[0].ContextMap()["key"])
	})
}

func TestWatchesYieldsEachSurvivorOnceWhileOthersAreCancelled(t *testing.T) {
	const survivors, doomed = Slice + 3, 3 * Slice // enough for the table of scopes to shrink
	for _, ownContexts := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			contexts := sameContext(t, survivors+doomed)
			for i := survivors; i < len(contexts); i++ {
				if contexts[i] = ctx; ownContexts {
					var stop context.CancelFunc
					contexts[i], stop = context.WithCancel(ctx)
					defer stop()
				}
			}
			f := newFanOut(t, 0, contexts)
			f.put(1)
			for _, ch := range f.channels[survivors:] { // which leaves the survivors marked by an unread event
				<-ch
			}
			marked, others := 0, 0
			for st := range f.Watches() {
				cancel()
				synctest.Wait() // which would never return if the mutex were held
				marked, others = marked+st.Events, others+1-st.Events
			}
			require.Equal(t, survivors, marked)
			require.LessOrEqual(t, others, Slice, "it had looked at more than a slice")
			for range f.Watches() {
				break
			}
			require.Zero(t, f.walks)
		})
	}
}

func TestCheckpointsDoNotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFanOut(t, 0, sameContext(t, 1))
		ch := f.channels[0]
		checkpoint := func(revisions ...int64) {
			f.locked(func() {
				for _, revision := range revisions {
					f.scopes.Values()[0].watches.Front().Checkpoint(wire.Header{Revision: revision})
				}
			})
			synctest.Wait()
		}
		checkpoint(1, 1)
		checkpoint(1)
		take(ch, 1)
		require.Empty(t, ch)

		f.put(2)
		checkpoint(3)
		take(ch, 2)
		require.Empty(t, ch)

		checkpoint(4)
		notice := <-ch
		require.True(t, notice.IsProgressNotify())
		require.Equal(t, int64(4), notice.Header.Revision)
	})
}

// Each of these fills one of the allocator's size classes.
func TestWhatEveryWatchAndResponseCostsHasNotGrown(t *testing.T) {
	require.LessOrEqual(t, int(reflect.TypeFor[watch]().Size()), 144)
	require.LessOrEqual(t, int(reflect.TypeFor[scope]().Size()), 32)
	require.LessOrEqual(t, int(reflect.TypeFor[batch.Batch]().Size()), 112)
}

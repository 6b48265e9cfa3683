package informer

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// Kubernetes' informer resynced from a store that lagged its queue, and so
// queued a key again behind its own deletion.
func TestAResyncNeverRevivesADeletedKey(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		f.write(put("a", "1"), put("b", "1"))
		inf := f.start(f.client(ours))
		sub := f.subscribe(inf, informer.WithResync(10*time.Second))
		sub.expect("added a=1", "added b=1")

		// The subscriber stands inside a resync, and the next is not timed until it goes on.
		sub.expect("resynced a=1", "resynced b=1")
		f.reach(inf, f.write(put("b", "2")))
		f.reach(inf, f.write(del("a")))
		sub.expect("updated b=2")
		f.until("a resync falls due while the delete is queued", func() bool {
			_, due := backlogs(inf)
			return due == 1
		})
		f.reach(inf, f.write(put("c", "1")))

		sub.expect("deleted a=1")
		sub.expect("resynced b=2")
		sub.expect("added c=1")
		sub.expect("resynced b=2", "resynced c=1")
	})
}

func TestASlowSubscriberDelaysNobodyAndItsBacklogIsBounded(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const limit, valueSize = 32 << 10, 4 << 10
		f := namespacedFixture(t)
		f.write(put("gone", "1"), put("reborn", "1"))
		inf := f.startAsUsersDo(f.client(ours), informer.WithBacklog(limit))
		slow, prompt := f.subscribe(inf), f.subscribe(inf)
		slow.next()
		prompt.next()

		for i := range 20 {
			f.write(put("busy", strings.Repeat(fmt.Sprint(i%10), valueSize)))
			u, _ := prompt.next()
			require.False(t, u.Diff)
			bytes, _ := backlogs(inf)
			require.Less(t, bytes, limit+3*valueSize)
		}
		f.write(put("busy", "last"), del("gone"), del("reborn"))
		f.reach(inf, f.write(put("reborn", "2")))

		require.True(t, slow.expect("added busy=last", "deleted gone=1", "deleted reborn=1", "added reborn=2").Diff)
		f.write(del("busy"))
		require.False(t, slow.expect("deleted busy=last").Diff)
	})
}

func TestASubscriberThatJoinsAmidWritesMissesAndRepeatsNothing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const writes = 40
		f := namespacedFixture(t)
		inf := f.start(f.client(ours))
		var subs []*subscription
		for i := range writes {
			f.write(put(fmt.Sprint(i), ""))
			subs = append(subs, f.subscribe(inf))
			subs[i].next()
		}
		for _, sub := range subs {
			for len(sub.replica) < writes {
				_, changes := sub.next()
				require.Len(t, changes, 1)
			}
		}
	})
}

func TestSubscribersOwnTheirChanges(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		inf := f.start(f.client(ours))
		one, other := f.subscribe(inf), f.subscribe(inf)
		one.expect()
		other.expect()
		f.write(put("a", "1"))
		clear(one.expect("added a=1").Changes)
		other.expect("added a=1")
	})
}

func TestASubscriberMayReadLeaveOrCancelFromItsLoop(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		f.write(put("a", "1"), put("b", "1"))
		inf := f.start(f.client(ours))
		for _, err := range inf.Changes(f.ctx) {
			require.NoError(t, err)
			f.write(put("c", "1"))
			f.requireTrue(f.read(inf), "a=1", "b=1", "c=1")
			break
		}
		bytes, _ := backlogs(inf)
		require.Zero(t, bytes, "the subscriber that left still has a backlog")

		ctx, cancel := context.WithCancel(f.ctx)
		defer cancel()
		var errs []error
		for _, err := range inf.Changes(ctx) {
			errs = append(errs, err)
			cancel()
		}
		require.Equal(t, []error{nil, context.Canceled}, errs)
	})
}

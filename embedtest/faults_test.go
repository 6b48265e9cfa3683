package embedtest_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestAMutedFollowerHearsTheLeaderAndIsNotHeard(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		m, leader := followerOf(t, c), leaderOf(t, c)
		muted, healthy := clientOf(t, c, m), clientOf(t, c, leader)
		ch := muted.Watch(t.Context(), "k")
		requireEvent(t, ch, put(t, healthy, "k"))

		m.Mute()
		requireEvent(t, ch, put(t, healthy, "k"))
		_, err := muted.Put(within(t, 5*time.Second), "unheard", "v")
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Empty(t, get(t, healthy, "unheard").Kvs)
		require.Equal(t, leader.ID(), uint64(m.Server().Leader()))

		m.Heal()
		require.Len(t, get(t, muted, "k").Kvs, 1)
	})
}

func TestAMutedLeaderIsReplaced(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		m := leaderOf(t, c)
		m.Mute()
		successor := leaderOf(t, c)
		require.NotSame(t, m, successor)
		rev := put(t, clientOf(t, c, successor), "k")

		m.Heal()
		eventually(t, "the member catches up", func() bool { return revisionOf(m) == rev })
	})
}

func TestAMemberWhoseStoreIsHeldPassesWritesOnAndAnswersThemWhenHealed(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		m := leaderOf(t, c)
		held := clientOf(t, c, m)
		lease, err := held.Grant(t.Context(), 60)
		require.NoError(t, err)
		ch := held.Watch(t.Context(), "k")

		m.HoldStore()
		leader := leaderOf(t, c)
		require.NotSame(t, m, leader)
		written := make(chan error, 1)
		go func() { written <- second(held.Put(t.Context(), "k", "v")) }()
		_, err = held.Get(within(t, 3*time.Second), "k", clientv3.WithSerializable())
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NoError(t, second(held.KeepAliveOnce(within(t, time.Second), lease.ID)))
		stored := get(t, clientOf(t, c, leader), "k")
		require.Len(t, stored.Kvs, 1)
		require.Empty(t, written)
		require.Empty(t, ch)

		m.Heal()
		require.NoError(t, <-written)
		requireEvent(t, ch, stored.Kvs[0].ModRevision)
	})
}

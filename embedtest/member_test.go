package embedtest_test

import (
	"context"
	"net"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/rafthttp"

	"github.com/watchstream/etcdwatch/embedtest"
)

func leaderOf(t *testing.T, c *embedtest.Cluster) *embedtest.Member {
	t.Helper()
	m, err := c.Leader(within(t, patience))
	require.NoError(t, err)
	return m
}

func followerOf(t *testing.T, c *embedtest.Cluster) *embedtest.Member {
	t.Helper()
	if leaderOf(t, c) == c.Member(0) {
		return c.Member(1)
	}
	return c.Member(0)
}

func revisionOf(m *embedtest.Member) int64 { return m.Server().KV().Rev() }

func TestRestartKeepsAddressDataAndWatches(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		m, local := c.Member(0), c.InProcessClient()
		id := m.ID()
		put(t, c.Client(), "before")
		ch := c.Client().Watch(t.Context(), "after")

		require.NoError(t, m.Restart(within(t, patience)))

		require.Equal(t, id, m.ID())
		require.Len(t, get(t, c.Client(), "before").Kvs, 1)
		requireEvent(t, ch, put(t, c.Client(), "after"))
		require.Error(t, local.Ctx().Err(), "the old server's in-process client is closed")
		require.Len(t, get(t, c.InProcessClient(), "after").Kvs, 1)
	})
}

func TestAStoppedMemberRefusesRealConnectionsUntilItRestarts(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t)
	c.Member(0).Stop()
	c.Member(0).Stop()
	_, err := net.Dial("tcp", c.Member(0).Endpoint())
	require.ErrorContains(t, err, "refused")

	require.NoError(t, c.Member(0).Restart(within(t, patience)))
	put(t, c.Client(), "k")
}

func TestLoadAStoppedMembersPortGoesToNobodyElse(t *testing.T) {
	if testing.Short() {
		t.Skip("a load test")
	}
	t.Parallel()
	c := embedtest.Start(t)
	c.Member(0).Stop()
	// Enough draws to hit a free port of the ephemeral range.
	for range 30_000 {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		require.NoError(t, l.Close())
		require.NotEqual(t, c.Member(0).Endpoint(), l.Addr().String())
	}
}

func TestStoppingTheLeaderHandsOver(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		leader, follower := leaderOf(t, c), followerOf(t, c)
		leader.Stop()
		require.NotEqual(t, leader.ID(), uint64(follower.Server().Leader()))
		put(t, clientOf(t, c, follower), "k")
	})
}

func TestRestartDoesNotWaitForAMissingQuorum(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		put(t, c.Client(), "k")
		for _, m := range c.Members() {
			m.Stop()
		}
		require.NoError(t, c.Member(0).Restart(within(t, patience)))
		_, err := c.Leader(within(t, 10*time.Second))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "no leader")

		require.NoError(t, c.Member(1).Restart(within(t, patience)))
		require.Len(t, get(t, clientOf(t, c, c.Member(0)), "k").Kvs, 1)
	})
}

func TestAPartitionedMemberKeepsItsClientsAndLearnsNothing(t *testing.T) {
	t.Parallel()
	for name, pick := range map[string]func(*testing.T, *embedtest.Cluster) *embedtest.Member{
		"leader": leaderOf, "follower": followerOf,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				c := embedtest.Start(t, embedtest.WithMembers(3))
				m := pick(t, c)
				cli := clientOf(t, c, m)
				ch := cli.Watch(t.Context(), "k")

				m.Partition()
				rev := put(t, clientOf(t, c, leaderOf(t, c)), "k")
				eventually(t, "the member loses its leader", func() bool { return m.Server().Leader() == 0 })
				require.Empty(t, get(t, cli, "k", clientv3.WithSerializable()).Kvs)

				m.Heal()
				requireEvent(t, ch, rev)
			})
		})
	}
}

func TestAPartitionOutlastsARestart(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		m := followerOf(t, c)
		m.Partition()
		require.NoError(t, m.Restart(within(t, patience)))
		rev := put(t, clientOf(t, c, leaderOf(t, c)), "k")
		require.Never(t, func() bool { return revisionOf(m) == rev }, 10*time.Second, 100*time.Millisecond)
		m.Heal()
		require.Len(t, get(t, clientOf(t, c, m), "k").Kvs, 1)
	})
}

func TestALaggingMemberStaysBehindAndKeepsItsLeader(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		m := leaderOf(t, c)
		m.Lag(time.Hour)
		leader := leaderOf(t, c)
		require.NotSame(t, m, leader)

		rev := put(t, clientOf(t, c, leader), "k")
		require.Never(t, func() bool { return revisionOf(m) == rev || m.Server().Leader() == 0 },
			20*time.Second, 100*time.Millisecond)

		m.Lag(0)
		eventually(t, "the member catches up", func() bool { return revisionOf(m) == rev })
	})
}

func TestALaggingMemberGetsEachWriteLate(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		lag := rafthttp.ConnReadTimeout + time.Second // after which a silent peer stream is given up
		c := embedtest.Start(t, embedtest.WithMembers(3))
		m := followerOf(t, c)
		ch := clientOf(t, c, m).Watch(t.Context(), "k")
		m.Lag(lag)
		began := time.Now()
		requireEvent(t, ch, put(t, clientOf(t, c, leaderOf(t, c)), "k"))
		require.GreaterOrEqual(t, time.Since(began), lag)
	})
}

func TestALearnerReplicatesAndRefusesWrites(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		rev := put(t, c.Client(), "k")
		for range 2 {
			learner, err := c.AddLearner(within(t, patience))
			require.NoError(t, err)
			require.True(t, learner.Server().IsLearner())
			require.Equal(t, rev, revisionOf(learner))
			_, err = clientOf(t, c, learner).Put(within(t, patience), "k", "v")
			require.ErrorContains(t, err, rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner))
		}
		require.Len(t, c.Members(), 3)
		require.Len(t, c.Endpoints(), 1)
		require.NoError(t, c.Member(1).Restart(within(t, patience)))
	})
}

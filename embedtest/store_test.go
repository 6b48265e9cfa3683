package embedtest_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestCompactReachesEveryConnectedMember(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), embedtest.WithAuth())
		old, latest := put(t, c.Client(), "k"), put(t, c.Client(), "k")
		followerOf(t, c).Lag(200 * time.Millisecond)
		rev, err := c.Compact(within(t, patience))
		require.NoError(t, err)
		require.Equal(t, latest, rev)
		for _, m := range c.Members() {
			require.Equal(t, latest, m.Server().KV().FirstRev())
		}
		_, err = c.Client().Get(within(t, patience), "k", clientv3.WithRev(old))
		require.ErrorIs(t, err, rpctypes.ErrCompacted)

		followerOf(t, c).Partition()
		rev, err = c.Compact(within(t, patience))
		require.NoError(t, err, "compacting twice, with a member cut off")
		require.Equal(t, latest, rev)
	})
}

func TestRestoreRollsBackUnderTheSameClusterID(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string][]embedtest.Option{
		"one member":    nil,
		"three members": {embedtest.WithMembers(3), embedtest.WithTLS(), embedtest.WithAuth()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				c := embedtest.Start(t, opts...)
				_, err := c.AddLearner(within(t, patience))
				require.NoError(t, err)
				rev := put(t, c.Client(), "kept")
				id := get(t, c.Client(), "kept").Header.ClusterId
				snap, err := c.Snapshot(within(t, patience))
				require.NoError(t, err)
				require.Equal(t, rev, snap.Revision)
				put(t, c.Client(), "lost")
				c.Member(0).Partition()

				require.NoError(t, c.Restore(within(t, patience), snap))

				for _, m := range c.Members() {
					require.Equal(t, rev, revisionOf(m))
					require.Equal(t, id, uint64(m.Server().Cluster().ID()))
				}
				require.Len(t, get(t, c.Client(), "kept").Kvs, 1)
				require.Empty(t, get(t, c.Client(), "lost").Kvs)
			})
		})
	}
}

func TestRestoreRefusesAForeignSnapshot(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t)
	for _, snap := range []*embedtest.Snapshot{nil, {Revision: 1}} {
		require.ErrorContains(t, c.Restore(t.Context(), snap), "must come from this cluster")
	}
	put(t, c.Client(), "still running")
}

func TestReplaceServesAnEmptyClusterWithAnotherID(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), embedtest.WithAuth())
		put(t, c.Client(), "k")
		id := get(t, c.Client(), "k").Header.ClusterId

		require.NoError(t, c.Replace(within(t, patience)))

		resp := get(t, c.Client(), "k")
		require.NotEqual(t, id, resp.Header.ClusterId)
		require.EqualValues(t, 1, resp.Header.Revision)
		_, err := newClient(t, c, embedtest.AsUser("", "")).Get(within(t, patience), "k")
		require.ErrorIs(t, err, rpctypes.ErrUserEmpty)
	})
}

package contract

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// deliver writes /k, which must reach every watch within a second. It returns the members
// that it came from, and how long it took.
func deliver(t *testing.T, c *embedtest.Cluster, watches []clientv3.WatchChan) (members []uint64, took time.Duration) {
	t.Helper()
	rev, began := put(t, c.Client(), "/k", ""), time.Now()
	for _, ch := range watches {
		resp := next(t, ch)
		require.NoError(t, resp.Err())
		require.Len(t, resp.Events, 1)
		require.Equal(t, rev, resp.Events[0].Kv.ModRevision)
		members = append(members, resp.Header.MemberId)
	}
	require.Less(t, time.Since(began), time.Second)
	return members, time.Since(began)
}

func TestSoak30ClientsSpreadOutAfterARollingRestart(t *testing.T) {
	onlyInSoak(t)
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		watches := make([]clientv3.WatchChan, 30)
		var sent meter
		for i := range watches {
			watches[i] = byNewClient.client(t, configOf(c, sent.option)).Watch(t.Context(), "/k")
		}
		sent.awaitChecks(t, 2*len(watches), c.Endpoints()...)
		for _, m := range c.Members() {
			require.NoError(t, m.Restart(bounded(t)))
			rev := putSomehow(t, c.Client())
			for _, ch := range watches {
				expect(t, ch, rev)
			}
		}
		shares := func(members []uint64) (n []int) {
			for _, m := range c.Members() {
				n = append(n, len(slices.DeleteFunc(slices.Clone(members), func(id uint64) bool { return id != m.ID() })))
			}
			return n
		}

		began := time.Now()
		at, slowest := deliver(t, c, watches)
		t.Logf("the members have %v watches after the restart", shares(at))
		var moves []time.Duration
		for ; time.Since(began) < 90*time.Second; time.Sleep(50 * time.Millisecond) {
			now, took := deliver(t, c, watches)
			for i := range now {
				if now[i] != at[i] {
					moves = append(moves, time.Since(began).Round(time.Second))
				}
			}
			at, slowest = now, max(slowest, took)
		}
		t.Logf("and %v after moves at %v; the slowest event took %v", shares(at), moves, slowest)
		require.GreaterOrEqual(t, slices.Min(shares(at)), 3)
		require.Greater(t, moves[len(moves)-1]-moves[0], 10*time.Second, "the moves are jittered")
	})
}

func TestLongWatchesSpreadToARecoveredMemberWithoutRisk(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		require.NoError(t, c.AddUser(bounded(t), "user", "password", "/k"))
		_, err := c.Client().RoleGrantPermission(bounded(t), "user", "/revoked", "", clientv3.PermissionType(clientv3.PermRead))
		require.NoError(t, err)
		ls := linksTo(t, c, 2)
		recovering := ls[1]
		recovering.Blackhole()

		// Each client moves on the toss of a coin, so all do the same once in 2^19 runs.
		const n = 20
		var sent [n]meter
		var clients []*clientv3.Client
		var busy, quiet, revoked []clientv3.WatchChan
		for i := range n {
			cfg := configOf(c, ls.option, sent[i].option, embedtest.AsUser("user", "password"))
			// With no refresh, a quiet watch that resumed from its cursor would find that compacted.
			cli := byNewClient.client(t, cfg, watchstream.WithCursorRefresh(0))
			clients = append(clients, cli)
			busy = append(busy, cli.Watch(t.Context(), "/k"))
			quiet = append(quiet, cli.Watch(t.Context(), "/k/quiet"))
			revoked = append(revoked, cli.Watch(t.Context(), "/revoked"))
		}
		sent[n-1].awaitChecks(t, 3, ls[0].Endpoint())
		_, err = c.Client().RoleRevokePermission(bounded(t), "user", "/revoked", "")
		require.NoError(t, err)
		deliver(t, c, busy)
		deliver(t, c, busy)
		compact(t, c)

		recovering.Heal()
		moved := 0
		for began := time.Now(); time.Since(began) < 38*stallTimeout; time.Sleep(2 * stallTimeout) {
			deliver(t, c, busy)
		}
		for i, cli := range clients {
			if sent[i].countTo("Watch", recovering.Endpoint()) > 0 {
				moved++
				require.Equal(t, 2, watcherOf(cli).Stats().Streams, "the revoked watch stays where it is")
			}
		}
		t.Logf("%d of %d clients moved", moved, n)
		require.Positive(t, moved)
		require.Less(t, moved, n)
		for key, watches := range map[string][]clientv3.WatchChan{"/k/quiet": quiet, "/revoked": revoked} {
			rev := put(t, c.Client(), key, "")
			for _, ch := range watches {
				expect(t, ch, rev)
			}
		}
	})
}

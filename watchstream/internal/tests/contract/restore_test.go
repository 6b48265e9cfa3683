package contract

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

var clusterKinds = map[string][]embedtest.Option{
	"one member":          nil,
	"one member, auth":    {embedtest.WithAuth()},
	"three members":       {embedtest.WithMembers(3)},
	"three members, auth": {embedtest.WithMembers(3), embedtest.WithAuth()},
}

func eachClusterKind(t *testing.T, test func(*testing.T, maker, *embedtest.Cluster)) {
	for name, opts := range clusterKinds {
		t.Run(name, func(t *testing.T) {
			eachMaker(t, func(t *testing.T, m maker) { test(t, m, embedtest.Start(t, opts...)) })
		})
	}
}

// restoreUnseen loses 20 writes to lostKey in a restore that ls hide until the cluster has passed its old
// revision. The first write after the restore is to /k.
func restoreUnseen(t *testing.T, c *embedtest.Cluster, ls links, ch clientv3.WatchChan, lostKey string, settle time.Duration) {
	snapshot, err := c.Snapshot(bounded(t))
	require.NoError(t, err)
	for range 20 {
		if rev := put(t, c.Client(), lostKey, "lost"); lostKey == "/k" {
			expect(t, ch, rev)
		}
	}
	time.Sleep(settle)
	for _, l := range ls {
		l.Blackhole()
	}
	require.NoError(t, c.Restore(bounded(t), snapshot))
	putSomehow(t, c.Client())
	for range 30 {
		put(t, c.Client(), "/other", "")
	}
	for _, l := range ls {
		l.Drop()
		l.Heal()
	}
}

func TestLongARestoreIsProvedByTheRaftIndex(t *testing.T) {
	t.Parallel()
	eachClusterKind(t, func(t *testing.T, m maker, c *embedtest.Cluster) {
		for range 20 { // a restore shows by the revisions that its snapshot holds
			put(t, c.Client(), "/other", "")
		}
		ls := linksTo(t, c, len(c.Members()))
		cli := m.client(t, configOf(c, ls.option))
		ch := cli.Watch(t.Context(), "/k")
		restoreUnseen(t, c, ls, ch, "/other", 12*time.Second) // by when the watch's cursor has passed the lost writes
		noticed := within(t, noticeTime)
		err := ending(t, ch)
		noticed()
		require.ErrorIs(t, err, watchstream.ErrClusterChanged)
		require.ErrorContains(t, err, "raft log")

		ch = cli.Watch(t.Context(), "/k")
		time.Sleep(3 * time.Second)
		for _, l := range ls {
			l.Drop()
		}
		expect(t, ch, put(t, c.Client(), "/k", ""))
	})
}

func TestLongARestoreIsProvedByTheLastEvent(t *testing.T) {
	t.Parallel()
	eachClusterKind(t, func(t *testing.T, m maker, c *embedtest.Cluster) {
		ls := linksTo(t, c, len(c.Members()))
		ch := m.client(t, configOf(c, ls.option)).Watch(t.Context(), "/k")
		restoreUnseen(t, c, ls, ch, "/k", 0) // too soon for a baseline
		err := ending(t, ch)
		require.ErrorIs(t, err, watchstream.ErrClusterChanged)
		require.ErrorContains(t, err, "no longer has the event")
	})
}

func TestARestoreIsProvedThoughTheLastEventIsWrittenAgain(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		fill(t, c.Client(), "/other", 20, 0) // a restore shows by the revisions that its snapshot holds
		ls := linksTo(t, c, 1)
		ch := m.client(t, configOf(c, ls.option)).Watch(t.Context(), "/p/", clientv3.WithPrefix())
		snapshot, err := c.Snapshot(bounded(t))
		require.NoError(t, err)
		expect(t, ch, put(t, c.Client(), "/p/job-1", ""), put(t, c.Client(), "/p/state", "ready"))
		time.Sleep(5 * time.Second) // for a baseline

		ls[0].Blackhole()
		require.NoError(t, c.Restore(bounded(t), snapshot))
		put(t, c.Client(), "/p/job-2", "")
		put(t, c.Client(), "/p/state", "ready")
		ls[0].Drop()
		ls[0].Heal()
		require.ErrorIs(t, ending(t, ch), watchstream.ErrClusterChanged)
	})
}

func TestLongRestartsAndCompactionsAreNoRestore(t *testing.T) {
	t.Parallel()
	eachClusterKind(t, func(t *testing.T, m maker, c *embedtest.Cluster) {
		cli := m.client(t, configOf(c))
		ch := cli.Watch(t.Context(), "/k")
		for i := range 3 {
			expect(t, ch, putSomehow(t, c.Client()))
			if i > 0 {
				resp, err := c.Client().Delete(bounded(t), "/k")
				require.NoError(t, err)
				expect(t, ch, resp.Header.Revision)
			}
			if i > 1 {
				compact(t, c)
			}
			time.Sleep(2 * time.Second)
			for _, member := range c.Members() {
				require.NoError(t, member.Restart(bounded(t)))
			}
		}
		expect(t, ch, putSomehow(t, c.Client()))
	})
}

func TestAReconnectCostsAFewRequestsHoweverManyStreamsThereAre(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithAuth())
		var sent meter
		ls := linksTo(t, c, 1)
		cli := m.client(t, configOf(c, ls.option, sent.option))
		var watches []clientv3.WatchChan
		for i := range 20 {
			watches = append(watches, cli.Watch(withTenant(t.Context(), i), "/k"))
		}
		for range 2 {
			rev := put(t, c.Client(), "/k", "")
			for _, ch := range watches {
				expect(t, ch, rev)
			}
			time.Sleep(3 * time.Second)
			sent.reset()
			ls[0].Drop()
			time.Sleep(3 * time.Second)
			require.Equal(t, 3, sent.count("quorum read"), "the revision, the last event and the next baseline")
			require.Equal(t, 2, sent.count("Status"))
			require.Equal(t, 1, sent.count("Authenticate"))
		}
	})
}

func TestANewStreamDoesNotWaitForTheAuditOfOthers(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndNew, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		ls := linksTo(t, c, 1)
		cli := m.client(t, configOf(c, ls.option))
		cli.Watch(t.Context(), "/k")
		c.Member(0).Partition() // an audit needs a quorum, and a watch does not
		ls[0].Drop()
		time.Sleep(time.Second)
		opened := within(t, 500*time.Millisecond)
		cli.Watch(withTenant(t.Context(), 1), "/k")
		opened()
	})
}

func TestARestoreIsProvedWhereOnlyTheClientsOwnConnectionWorks(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		ls := linksTo(t, c, 2)
		var dialsLeft atomic.Int64
		dialsLeft.Store(byNew.connections(len(ls)))
		cli := byNew.client(t, configOf(c, ls.option, dialling(func(ctx context.Context, addr string) (net.Conn, error) {
			if dialsLeft.Add(-1) < 0 {
				return nil, errors.New("no more connections")
			}
			return embedtest.Dial(ctx, addr)
		})))
		ch := cli.Watch(t.Context(), "/k")
		restoreUnseen(t, c, ls, ch, "/k", 0)
		time.Sleep(5 * time.Second)
		dialsLeft.Store(1)
		cli.ActiveConnection().Connect()
		cli.ActiveConnection().ResetConnectBackoff()
		put(t, c.Client(), "/k", "after a gap")
		require.ErrorIs(t, ending(t, ch), watchstream.ErrClusterChanged)
	})
}

package informer

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
	"github.com/watchstream/etcdwatch/watchstream/inprocess"
)

func TestPagesArePinnedToOneRevisionAndTheWatchContinuesFromIt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		f.write(put("a", "1"), put("b", "1"), put("c", "1"), put("d", "1"), put("e", "1"), elsewhere)
		tap := newTap(f.client(ours))
		tap.after = func(kind readKind, n int64) {
			if kind == pageRead && n == 1 {
				_, err := f.kv.Txn(f.ctx).Then(put("a", "2"), del("d"), put("e", "2")).Commit()
				assert.NoError(t, err)
			}
		}
		tap.hold()
		inf := f.startAsUsersDo(tap.client(), informer.WithPageSize(2))
		<-inf.Synced()
		sub := f.subscribe(inf)

		first := sub.expect("added a=1", "added b=1", "added c=1", "added d=1", "added e=1")
		require.EqualValues(t, 3, tap.reads[pageRead].Load())
		tap.release()
		second := sub.expect("updated a=2", "deleted d=1", "updated e=2")

		f.requireTrue(first.Snapshot, "a=1", "b=1", "c=1", "d=1", "e=1")
		f.requireTrue(second.Snapshot, "a=2", "b=1", "c=1", "e=2")
		require.True(t, first.Diff)
		require.False(t, second.Diff)
	})
}

func TestAnInformerOnASingleKeyTakesAndNeedsNoLongerOne(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		const key = prefix + "config"
		cluster := embedtest.Start(t, embedtest.WithAuth())
		f := newFixture(t, cluster)
		require.NoError(t, cluster.AddUser(f.ctx, "app", "secret", "elsewhere/"))
		_, err := cluster.Client().RoleGrantPermission(f.ctx, "app", key, "", clientv3.PermissionType(clientv3.PermRead))
		require.NoError(t, err)
		f.write(put("config", "1"), put("config.bak", "0"))

		cli := f.client(kind, embedtest.AsUser("app", "secret"))
		inf, err := informer.New(f.ctx, cli, key, informer.WithSingleKey())
		require.NoError(t, err)
		sub := f.subscribe(f.synced(inf))
		sub.expect("added config=1")
		f.write(put("config\x00", "0"), put("config.bak", "1"))
		require.Equal(t, []string{"config=1"}, pairsOf(f.read(inf).All()))
		f.write(del("config"), del("config.bak"))
		sub.expect("deleted config=1")

		_, _, err = inf.Get(f.ctx, key+".bak")
		require.ErrorIs(t, err, informer.ErrOutsidePrefix)
		_, err = informer.New(f.ctx, cli, "", informer.WithSingleKey())
		require.ErrorContains(t, err, "needs a key")
	})
}

func smallMessages(cfg *clientv3.Config) { cfg.MaxCallRecvMsgSize, cfg.MaxCallSendMsgSize = 5000, 5000 }

// largePuts fit smallMessages one by one, but not together.
func largePuts() (ops []clientv3.Op) {
	for i := range 20 {
		ops = append(ops, put(fmt.Sprint(i), strings.Repeat("x", 1000)))
	}
	return ops
}

func TestPagesShrinkToTheClientsMessageLimit(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		f.write(largePuts()...)
		inf := f.start(f.client(ours, smallMessages))
		require.Equal(t, 20, f.read(inf).Len())
	})
}

func TestSnapshotsAreOrderedAndNeverChange(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		inf := f.start(f.client(ours))
		lease, err := f.cluster.Client().Grant(f.ctx, 600)
		require.NoError(t, err)
		f.write(put("c", "4"), put("a", "1"), put("b/2", "3"), put("\xff", "5"), clientv3.OpPut(prefix+"b/1", "2", clientv3.WithLease(lease.ID)))
		s := f.read(inf)
		f.write(clientv3.OpDelete(prefix, clientv3.WithPrefix()))
		f.requireTrue(f.read(inf))

		f.requireTrue(s, "a=1", "b/1=2", "b/2=3", "c=4", "\xff=5")
		require.Equal(t, []string{"b/1=2", "b/2=3"}, pairsOf(s.Prefix("p/b/")))
		require.Equal(t, []string{"a=1", "b/1=2"}, pairsOf(s.Range("p/a", "p/b/2")))
		require.Equal(t, []string{"c=4", "\xff=5"}, pairsOf(s.Range("p/c", "")))
		require.Empty(t, pairsOf(s.Range("p/c", "p/a")))
		require.Len(t, pairsOf(s.Prefix("")), 5)
		kv, ok := s.Get("p/b/1")
		require.True(t, ok)
		require.Equal(t, lease.ID, kv.Lease)
		_, ok = s.Get("p/b")
		require.False(t, ok)
	})
}

func TestAnEmptyPrefixCoversANamespaceAndNothingElse(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := namespacedFixture(t)
		neighbour := f.inNamespace("/neighbour/")
		f.write(clientv3.OpPut("a", ""), clientv3.OpPut("b", ""))
		neighbour.write(clientv3.OpPut("x", ""))
		inf, err := informer.New(f.ctx, f.client(kind), "", informer.WithPageSize(1))
		require.NoError(t, err)
		defer inf.Stop()
		require.NoError(t, inf.WaitSynced(f.ctx))
		f.write(clientv3.OpPut("\xff", ""), clientv3.OpDelete("a"))
		neighbour.write(clientv3.OpPut("y", ""))

		var keys []string
		for kv := range f.read(inf).All() {
			keys = append(keys, kv.Key)
		}
		require.Equal(t, []string{"b", "\xff"}, keys)
	})
}

func TestAUserNeedsPermissionForThePrefixOnly(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, embedtest.Start(t, embedtest.WithAuth()))
		require.NoError(t, f.cluster.AddUser(f.ctx, "reader", "password", prefix))
		cli := f.client(ours, embedtest.AsUser("reader", "password"))

		inf := f.start(cli)
		f.write(put("a", "1"))
		f.write(elsewhere)
		f.requireTrue(f.read(inf), "a=1")

		denied, err := informer.New(f.ctx, cli, "secrets/")
		require.NoError(t, err)
		defer denied.Stop()
		err = denied.WaitSynced(f.ctx)
		require.ErrorIs(t, err, informer.ErrStopped)
		require.ErrorIs(t, err, rpctypes.ErrPermissionDenied)
		require.ErrorContains(t, err, `listing "secrets/"`)
	})
}

func TestStoppingReleasesReadersAndSubscribers(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"Stop", "context", "client"} {
		t.Run(how, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				// No namespace: etcd's wrapper has a data race between Watch and Close.
				f := newFixture(t, embedtest.Start(t))
				cli := f.client(ours)
				ctx, cancel := context.WithCancel(f.ctx)
				defer cancel()
				inf, err := informer.New(ctx, cli, prefix)
				require.NoError(t, err)
				defer inf.Stop()
				sub := f.subscribe(inf)
				sub.expect()
				waiting := make(chan error)
				go func() {
					_, err := inf.WaitRevision(f.ctx, 1<<60)
					waiting <- err
				}()

				map[string]func(){"Stop": inf.Stop, "context": cancel, "client": func() { _ = cli.Close() }}[how]()

				require.ErrorIs(t, <-waiting, informer.ErrStopped)
				_, err, _ = sub.pull()
				require.ErrorIs(t, err, informer.ErrStopped)
				_, err = inf.Snapshot(f.ctx, informer.Stale())
				require.ErrorIs(t, err, informer.ErrStopped)
			})
		})
	}
}

func TestItWorksOnInProcessClients(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		whole := newFixture(t, embedtest.Start(t))
		for name, cli := range map[string]*clientv3.Client{
			"/stock/":       whole.cluster.InProcessClient(),
			"/watchstream/": inprocess.NewClient(whole.cluster.Member(0).Server()),
		} {
			t.Cleanup(func() { _ = cli.Close() })
			f := whole.inNamespace(name)
			f.requireConsistentReads(f.start(f.confine(cli)))
		}
	})
}

func TestBadInputIsNamed(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		cli := f.client(stock)
		for _, bad := range []*clientv3.Client{nil, {}} {
			_, err := informer.New(f.ctx, bad, prefix)
			require.ErrorContains(t, err, "client is nil or has no KV")
		}
		for want, opt := range map[string]informer.Option{
			"WithPageSize(0)": informer.WithPageSize(0),
			"WithBacklog(-1)": informer.WithBacklog(-1),
			"WithLogger":      informer.WithLogger(nil),
			"option 0 is nil": nil,
		} {
			_, err := informer.New(f.ctx, cli, prefix, opt)
			require.ErrorContains(t, err, want)
		}

		inf := f.start(cli)
		_, _, err := inf.Get(f.ctx, "q")
		require.ErrorIs(t, err, informer.ErrOutsidePrefix)
		_, err = inf.WaitRevision(f.ctx, -1)
		require.ErrorContains(t, err, "negative")
		var errs []error
		for _, err := range inf.Changes(f.ctx, informer.WithResync(0)) {
			errs = append(errs, err)
		}
		require.Len(t, errs, 1)
		require.ErrorContains(t, errs[0], "WithResync(0s)")
	})
}

package informer

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

func TestAfterCompactionExactlyTheDifferenceIsEmitted(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := newFixture(t, embedtest.Start(t))
		link, err := f.cluster.Member(0).NewLink()
		require.NoError(t, err)
		inf := f.start(f.client(kind, embedtest.Via(link.Endpoint())))
		sub := f.subscribe(inf)
		sub.expect()
		f.write(put("gone", "1"), put("kept", "1"), put("reborn", "1"), put("rewritten", "1"))
		sub.next()

		link.Blackhole()
		f.write(del("gone"), del("reborn"), put("rewritten", "2"), put("brief", "1"))
		f.write(put("reborn", "1"), put("rewritten", "3"), del("brief"), put("new", "1"))
		_, err = f.cluster.Compact(f.ctx)
		require.NoError(t, err)
		link.Drop()
		link.Heal()

		u := sub.expect("deleted gone=1", "added new=1", "deleted reborn=1", "added reborn=1", "updated rewritten=3")
		require.True(t, u.Diff)
		f.requireTrue(u.Snapshot, "kept=1", "new=1", "reborn=1", "rewritten=3")
		f.write(del("kept"))
		sub.expect("deleted kept=1")
	})
}

func TestAListThatIsCompactedHalfwayStartsAgain(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, embedtest.Start(t))
		f.write(put("a", "1"), put("b", "1"))
		tap := newTap(f.client(ours))
		paused, resume := tap.pause(pageRead, 1)
		inf, err := informer.New(f.ctx, tap.client(), prefix, informer.WithPageSize(1))
		require.NoError(t, err)
		defer inf.Stop()

		<-paused
		f.write(put("a", "2"), put("b", "2"))
		_, err = f.cluster.Compact(f.ctx)
		require.NoError(t, err)
		resume()
		f.subscribe(inf).expect("added a=2", "added b=2")
	})
}

func TestAfterARollbackOrReplacementExactlyTheDifferenceIsEmitted(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := newFixture(t, embedtest.Start(t))
		link, err := f.cluster.Member(0).NewLink()
		require.NoError(t, err)
		f.write(put("a", "1"), put("b", "1"), put("c", "1"))
		backup, err := f.cluster.Snapshot(f.ctx)
		require.NoError(t, err)
		inf := f.start(f.client(kind, embedtest.Via(link.Endpoint())))
		sub := f.subscribe(inf)
		sub.next()
		f.write(put("a", "lost"))
		f.write(del("b"), put("d", "1"))
		sub.next()
		sub.next()

		link.Blackhole()
		require.NoError(t, f.cluster.Restore(f.ctx, backup))
		f.write(put("a", "2")) // at the revision and version that "lost" had
		link.Drop()
		link.Heal()
		f.requireTrue(f.read(inf), "a=2", "b=1", "c=1")
		sub.expect("updated a=2", "added b=1", "deleted d=1")

		link.Blackhole()
		require.NoError(t, f.cluster.Replace(f.ctx))
		for range 5 { // so that only the id gives the new cluster away
			f.write(elsewhere)
		}
		f.write(put("c", "1"))
		link.Drop()
		link.Heal()
		f.requireTrue(f.read(inf), "c=1")
		sub.expect("deleted a=2", "deleted b=1", "deleted c=1", "added c=1")
	})
}

func TestWithWatchstreamARollbackIsNoticedWithoutARead(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, embedtest.Start(t))
		backup, err := f.cluster.Snapshot(f.ctx)
		require.NoError(t, err)
		sub := f.subscribe(f.start(f.client(ours)))
		sub.expect()
		f.write(put("a", "1"))
		sub.expect("added a=1")

		require.NoError(t, f.cluster.Restore(f.ctx, backup))
		f.requireTrue(sub.expect("deleted a=1").Snapshot)
	})
}

func TestReadersNeverSeeHalfARelist(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		f.write(put("a", "1"), put("b", "1"))
		tap := newTap(f.client(ours))
		tap.lose.Store(true)
		paused, resume := tap.pause(pageRead, 4)
		inf := f.startAsUsersDo(tap.client(), informer.WithPageSize(1))
		f.write(put("a", "2"), put("b", "2"))
		tap.inject <- compacted

		<-paused // on the relist's second page
		f.requireTrue(f.read(inf, informer.Stale()), "a=1", "b=1")
		tap.lose.Store(false)
		resume()
		f.requireTrue(f.read(inf), "a=2", "b=2")
	})
}

// Kubernetes' informer looked for deleted keys in a store that its consumer
// filled. A key whose add was still queued was not there, and so never deleted.
func TestARelistDeletesAKeyWhoseAddIsStillQueued(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		tap := newTap(f.client(ours))
		inf := f.start(tap.client())
		sub := f.subscribe(inf)
		sub.expect()

		f.reach(inf, f.write(put("a", "1")))
		tap.lose.Store(true)
		deleted := f.write(del("a"))
		tap.inject <- compacted
		f.until("the relist", func() bool { return f.read(inf, informer.Stale()).Revision() >= deleted })

		sub.expect("added a=1")
		sub.expect("deleted a=1")
	})
}

func TestAWatchThatFailsIsResumedWithoutSkippingAChange(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		tap := newTap(f.client(ours))
		sub := f.subscribe(f.start(tap.client()))
		sub.expect()
		f.until("the watch", func() bool { return tap.watches.Load() == 1 })

		tap.lose.Store(true)
		f.write(put("a", "1"), put("b", "1"))
		f.write(del("a"))
		f.until("both are lost", func() bool { return tap.lost.Load() == 3 })
		tap.lose.Store(false)
		tap.inject <- failure

		// They arrive as one catch-up response, and are still a revision each.
		f.requireTrue(sub.expect("added a=1", "added b=1").Snapshot, "a=1", "b=1")
		f.requireTrue(sub.expect("deleted a=1").Snapshot, "b=1")
		require.EqualValues(t, 1, tap.reads[pageRead].Load())
	})
}

func TestAnEventThatRevealsALostOneCausesARelist(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		lost, revealing clientv3.Op
		want            []string
	}{
		"delete of an unknown key": {put("x", "1"), del("x"), []string{"added b=1"}},
		"update of an unknown key": {put("x", "1"), put("x", "2"), []string{"added b=1", "added x=2"}},
		"skipped version":          {put("a", "2"), put("a", "3"), []string{"updated a=3", "added b=1"}},
		"creation of a known key":  {del("a"), put("a", "2"), []string{"deleted a=1", "added a=2", "added b=1"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				f := namespacedFixture(t)
				f.write(put("a", "1"))
				tap := newTap(f.client(ours))
				tap.lose.Store(true)
				sub := f.subscribe(f.start(tap.client()))
				sub.next()
				f.write(c.lost)
				f.until("it is lost", func() bool { return tap.lost.Load() == 1 })
				tap.lose.Store(false)
				f.write(put("b", "1"), c.revealing)
				require.True(t, sub.expect(c.want...).Diff)
			})
		})
	}
}

func TestARollbackBehindWhatReadersSawIsNoticedWhenTheWatchResumes(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, embedtest.Start(t))
		f.write(put("a", "1"))
		backup, err := f.cluster.Snapshot(f.ctx)
		require.NoError(t, err)
		tap := newTap(f.client(stock))
		tap.old = true
		inf := f.start(tap.client())
		f.write(elsewhere)
		f.reach(inf, f.write(elsewhere)) // by a check, which leaves the watch's revision behind

		require.NoError(t, f.cluster.Restore(f.ctx, backup))
		tap.inject <- failure
		f.until("the next watch", func() bool { return tap.watches.Load() == 2 })
		f.write(put("a", "2"))
		f.write(elsewhere)
		f.requireTrue(f.read(inf), "a=2")
	})
}

func TestARevisionOverTheClientsMessageLimitIsListed(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := namespacedFixture(t)
		sub := f.subscribe(f.start(f.client(kind, smallMessages)))
		sub.expect()
		f.write(largePuts()...)
		u, _ := sub.next()
		require.Equal(t, 20, u.Snapshot.Len())
	})
}

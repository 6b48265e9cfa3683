package contract

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

func awaitFeeds(t *testing.T, w *watchstream.Watcher, n int) {
	t.Helper()
	eventually(t, fmt.Sprint(n, " watches on the server"), func() bool { return w.Stats().Feeds == n })
}

func drain(ch clientv3.WatchChan) {
	go func() {
		for range ch {
		}
	}()
}

func TestLoadKeysAndPrefixesUnderASharedPrefixAreOneWatcher(t *testing.T) {
	underLoad(t)
	c := embedtest.Start(t)
	link := newLink(t, c.Member(0).Endpoint())
	_, w := connect(t, c, via(link.Endpoint()), watchstream.WithSharedPrefix("/p/1", "/p/", "/p/"))
	ctx, cancel := context.WithCancel(t.Context())
	keys, prefixes := make([]clientv3.WatchChan, 10_000), make([]clientv3.WatchChan, 1000)
	inParallel(len(keys), func(i int) { keys[i] = w.Watch(ctx, fmt.Sprint("/p/", i, "/k")) })
	inParallel(len(prefixes), func(i int) { prefixes[i] = w.Watch(ctx, fmt.Sprint("/p/", i, "/"), clientv3.WithPrefix()) })
	last := w.Watch(t.Context(), "/p/last")
	require.Equal(t, 1, c.Watchers())

	link.Drop()
	first, second := put(t, c.Client(), "/p/7/k", ""), put(t, c.Client(), "/p/7/other", "")
	expect(t, keys[7], first)
	expect(t, prefixes[7], first, second)
	expect(t, last, put(t, c.Client(), "/p/last", ""))
	require.False(t, slices.ContainsFunc(slices.Concat(keys, prefixes), func(ch clientv3.WatchChan) bool { return len(ch) > 0 }))
	require.NoError(t, c.WaitWatchers(bounded(t), 1))

	before := w.Stats().CancelsSent
	cancel()
	eventually(t, "the cancellations", func() bool { return w.Stats().Watches == 1 })
	expect(t, last, put(t, c.Client(), "/p/last", ""))
	require.Equal(t, before, w.Stats().CancelsSent)
}

func TestAWatchRidesOnlyOnASharedPrefixThatHasAllItNeeds(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		type options = []clientv3.OpOption
		for name, tc := range map[string]struct {
			prefix      string
			wide, inner options
			feeds       int
		}{
			"a prefix that is not shared":   {"/other/", nil, nil, 2},
			"a filter of its own":           {"/p/", nil, options{clientv3.WithFilterPut()}, 1},
			"what the wide one filters out": {"/p/", options{clientv3.WithFilterPut()}, nil, 1},
			"previous values that it has":   {"/p/", options{clientv3.WithPrevKV()}, options{clientv3.WithPrevKV()}, 1},
			"previous values to spare":      {"/p/", options{clientv3.WithPrevKV()}, nil, 1},
			"previous values that it lacks": {"/p/", nil, options{clientv3.WithPrevKV()}, 2},
			"periodic progress":             {"/p/", nil, options{clientv3.WithProgressNotify()}, 2},
			"a range that sticks out":       {"/p/", nil, options{clientv3.WithRange("/q")}, 2},
			"a range without an end":        {"/p/", nil, options{clientv3.WithFromKey()}, 2},
		} {
			_, w := connect(t, c, nil, watchstream.WithSharedPrefix(tc.prefix))
			w.Watch(t.Context(), "/p/", append(tc.wide, clientv3.WithPrefix())...)
			w.Watch(t.Context(), "/p/k", tc.inner...)
			require.Equal(t, tc.feeds, w.Stats().Feeds, name)
		}
		_, w := connect(t, c, nil, watchstream.WithSharedPrefix("/p/"), watchstream.WithoutSharing())
		w.Watch(t.Context(), "/p/", clientv3.WithPrefix())
		w.Watch(t.Context(), "/p/k")
		require.Equal(t, 2, w.Stats().Feeds)
	})
}

func TestASharedPrefixIsKeptOnlyWhileAWatchLiesUnderIt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		history := fill(t, c.Client(), "/p/a", 3, 0)
		_, w := connect(t, c, nil, watchstream.WithSharedPrefix("/p/"))
		w.Watch(t.Context(), "/elsewhere")
		ctx, cancel := context.WithCancel(t.Context())
		// Watches from the past catch up alone, and then bring it about.
		a, b := w.Watch(ctx, "/p/a", clientv3.WithRev(history[0])), w.Watch(ctx, "/p/b", clientv3.WithRev(history[0]))
		expect(t, a, history...)
		eventually(t, "them to board", func() bool { s := w.Stats(); return s.Feeds == 2 && s.CancelsSent >= 2 })
		expect(t, b, put(t, c.Client(), "/p/b", ""))
		cancel()
		awaitFeeds(t, w, 1)
	})
}

func TestAUserWhoMayNotReadAllOfASharedPrefixGetsAFeedForEachWatch(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		require.NoError(t, c.AddUser(bounded(t), "user", "password", "/p/mine/"))
		core, logs := observer.New(zap.InfoLevel)
		_, w := connect(t, c, []embedtest.ClientOption{embedtest.AsUser("user", "password")},
			watchstream.WithSharedPrefix("/p/"), watchstream.WithLogger(zap.New(core)))
		watches := make([]clientv3.WatchChan, 50)
		inParallel(len(watches), func(i int) { watches[i] = w.Watch(withTenant(t.Context(), i%2), fmt.Sprint("/p/mine/", i)) })
		requireSame(t, rpctypes.ErrPermissionDenied, ending(t, w.Watch(t.Context(), "/p/theirs")))
		expect(t, watches[7], put(t, c.Client(), "/p/mine/7", ""))
		require.Equal(t, len(watches), w.Stats().Feeds)

		require.NoError(t, w.Close())
		require.Equal(t, 1, logs.Len())
		require.Equal(t, "/p/", logs.All()[0].ContextMap()["prefix"])
	})
}

func TestARidersPermissionIsCheckedAndIsItsOwn(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		require.NoError(t, c.AddUser(bounded(t), "user", "password", "/p/"))
		link := newLink(t, c.Member(0).Endpoint())
		_, w := connect(t, c, append(via(link.Endpoint()), embedtest.AsUser("user", "password")), watchstream.WithSharedPrefix("/p/"))
		wide, early := w.Watch(t.Context(), "/p/", clientv3.WithPrefix()), w.Watch(t.Context(), "/p/kept")
		_, err := c.Client().RoleRevokePermission(bounded(t), "user", "/p/", "/p0")
		require.NoError(t, err)
		_, err = c.Client().RoleGrantPermission(bounded(t), "user", "/p/kept", "", clientv3.PermissionType(clientv3.PermRead))
		require.NoError(t, err)

		requireSame(t, rpctypes.ErrPermissionDenied, ending(t, w.Watch(t.Context(), "/p/lost")))
		late := w.Watch(t.Context(), "/p/kept", clientv3.WithFilterDelete())
		link.Drop()
		requireSame(t, rpctypes.ErrPermissionDenied, ending(t, wide))
		rev := put(t, c.Client(), "/p/kept", "")
		expect(t, early, rev)
		expect(t, late, rev)
	})
}

func TestWhatEndsOrPausesOneWatchUnderAPrefixLeavesTheOthers(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, limited(64*kib), watchstream.WithSharedPrefix("/p/"), watchstream.WithBacklogBudget(1))
		slow, huge, other := w.Watch(t.Context(), "/p/slow"), w.Watch(t.Context(), "/p/huge"), w.Watch(t.Context(), "/p/other")

		revisions := fill(t, c.Client(), "/p/slow", 5, 1)
		awaitPaused(t, w)
		expect(t, other, put(t, c.Client(), "/p/other", ""))
		expect(t, slow, revisions...)

		put(t, c.Client(), "/p/huge", strings.Repeat("v", 65*kib))
		require.Equal(t, codes.ResourceExhausted, status.Code(ending(t, huge)))
		// Each may have had to begin again, and must have caught up before the compaction.
		expect(t, other, put(t, c.Client(), "/p/other", ""))
		expect(t, slow, put(t, c.Client(), "/p/slow", ""))

		compact(t, c)
		requireSame(t, rpctypes.ErrCompacted, ending(t, w.Watch(t.Context(), "/p/old", clientv3.WithRev(revisions[0]))))
		awaitFeeds(t, w, 1)
		expect(t, slow, put(t, c.Client(), "/p/slow", ""))
	})
}

func TestRidersMayWriteToTheirBytes(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, nil, watchstream.WithSharedPrefix("/p/"))
		put(t, c.Client(), "/p/k", "old")
		watches := []clientv3.WatchChan{
			w.Watch(t.Context(), "/p/", clientv3.WithPrefix(), clientv3.WithPrevKV()),
			w.Watch(t.Context(), "/p/k", clientv3.WithPrevKV()),
			w.Watch(t.Context(), "/p/k", clientv3.WithPrefix(), clientv3.WithPrevKV()),
		}
		require.Equal(t, 1, w.Stats().Feeds)
		fill(t, c.Client(), "/p/k", 3, 3) // so that some wait in a backlog, and are copied only later
		for _, ch := range watches {
			for i, ev := range events(t, ch, 3) {
				require.Equal(t, "/p/k vvv "+[]string{"old", "vvv", "vvv"}[i], fmt.Sprintf("%s %s %s", ev.Kv.Key, ev.Kv.Value, ev.PrevKv.Value))
				clear(ev.Kv.Key)
				clear(ev.Kv.Value)
				clear(ev.PrevKv.Value)
			}
		}
	})
}

func TestInformersOnOneClientShareAStreamAndAWatcher(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var tap wiretap
		cli, w := connect(t, c, []embedtest.ClientOption{tap.option})
		own := w.Watch(t.Context(), "/own")
		var informers []*informer.Informer
		for range 50 {
			inf, err := informer.New(t.Context(), cli, "/p/")
			require.NoError(t, err)
			defer inf.Stop()
			informers = append(informers, inf)
		}
		put(t, c.Client(), "/p/k", "")
		for _, inf := range informers {
			put(t, c.Client(), "/other", "") // which takes progress to get past
			_, found, err := inf.Get(bounded(t), "/p/k")
			require.NoError(t, err)
			require.True(t, found)
		}
		awaitFeeds(t, w, 2)
		require.Equal(t, int64(2), tap.streams.Load())
		expect(t, own, put(t, c.Client(), "/own", "")) // and none of their progress
	})
}

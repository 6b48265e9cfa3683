package contract

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inprocess"
)

var whereNothingIsShared = except{"proxy": "only etcd's own answers allow sharing", "kine": "only etcd's own answers allow sharing"}

func TestLoadOnAnyServerTenThousandTwinsAreOneWatcher(t *testing.T) {
	underLoad(t)
	eachTarget(t, []string{"ours"}, whereNothingIsShared, func(x *target) {
		twins := make([]clientv3.WatchChan, 10_000)
		ctx, cancel := context.WithCancel(x.Context())
		inParallel(len(twins), func(i int) { twins[i] = x.cli.Watch(ctx, "/k") })
		last := x.watch("/k")
		x.awaitWatchers(1)
		if x.link != nil {
			x.link.Drop()
		}
		rev := x.put("/k", "")
		for _, ch := range append(twins, last) {
			expect(x.T, ch, rev)
		}
		x.awaitWatchers(1)

		before := x.ours.Stats()
		cancel()
		eventually(x.T, "the cancellations", func() bool { return x.ours.Stats().Watches == 1 })
		expect(x.T, last, x.put("/k", ""))
		require.Equal(x, before.CancelsSent, x.ours.Stats().CancelsSent)
		require.Equal(x, before.CancelsCoalesced+uint64(len(twins)), x.ours.Stats().CancelsCoalesced)
	})
}

func TestOnAnyServerAJoinerOfALaggingFeedSeesOnlyLaterWrites(t *testing.T) {
	eachTarget(t, []string{"ours"}, except{"inprocess": noLink, "proxy": "the proxy's own sharing shows earlier writes", "kine": "kine shows earlier writes that it has yet to poll"}, func(x *target) {
		first := x.watch("/k")
		x.link.SetDelay(20 * time.Millisecond) // so that the feed has yet to bring each earlier write
		var all []int64
		for range 5 {
			before := x.put("/k", "")
			joiner := x.watch("/k")
			after := x.put("/k", "")
			expect(x.T, joiner, after)
			all = append(all, before, after)
		}
		expect(x.T, first, all...)
	})
}

func TestOnAnyServerATwinFromThePastCatchesUpAloneAndThenMerges(t *testing.T) {
	eachTarget(t, []string{"ours"}, whereNothingIsShared, func(x *target) {
		history := fill(x.T, x.store, "/k", 3, 1)
		x.put("/other", "")
		current := x.watch("/k")
		late := x.watch("/k", clientv3.WithRev(history[1]))
		expect(x.T, late, history[1:]...)
		if x.server != "etcd-3.4" { // where only an event shows that it has caught up
			x.awaitWatchers(1)
		}
		rev := x.put("/k", "")
		expect(x.T, current, rev)
		expect(x.T, late, rev)
		x.awaitWatchers(1)
	})
}

func TestOnAnyServerACompactedTwinEndsAlone(t *testing.T) {
	eachTarget(t, []string{"ours"}, except{"proxy": "the proxy's own sharing hides the compaction"}, func(x *target) {
		current := x.watch("/k")
		others := fill(x.T, x.store, "/other", 4, 1)
		x.compact(others[2])
		// The feed has seen nothing since, but the stock client would fail, so we do.
		requireSame(x.T, rpctypes.ErrCompacted, ending(x.T, x.watch("/k", clientv3.WithRev(others[0]))))
		expect(x.T, current, x.put("/k", ""))
	})
}

func TestOnlyIdenticalWatchesOfOneKeyShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, nil)
		kinds := [][]clientv3.OpOption{
			nil, {clientv3.WithPrevKV()}, {clientv3.WithFragment()},
			{clientv3.WithProgressNotify()}, {clientv3.WithFilterPut()}, {clientv3.WithFilterDelete()},
		}
		for _, opts := range kinds {
			w.Watch(t.Context(), "/k", opts...)
			w.Watch(t.Context(), "/k", append(opts, clientv3.WithCreatedNotify())...) // not the server's business
		}
		w.Watch(withTenant(t.Context(), 1), "/k")
		require.Equal(t, len(kinds)+1, c.Watchers())
		require.Zero(t, w.Stats().CancelsSent)
	})
}

func TestOnAnyServerAppendingToAKeyOrValueOverwritesNothing(t *testing.T) {
	eachTarget(t, []string{"ours"}, nil, func(x *target) {
		x.put("/k", "old")
		ch := x.watch("/k", clientv3.WithPrevKV())
		x.put("/k", "new")
		ev := events(x.T, ch, 1)[0]
		for _, b := range [][]byte{ev.Kv.Key, ev.Kv.Value, ev.PrevKv.Key, ev.PrevKv.Value} {
			_ = append(b, '!')
		}
		require.Equal(x, "/k new /k old", fmt.Sprintf("%s %s %s %s", ev.Kv.Key, ev.Kv.Value, ev.PrevKv.Key, ev.PrevKv.Value))
	})
}

func TestKeepEveryWatchMayWipeTheSecretThatItIsGiven(t *testing.T) {
	keep(t, except{"stock/inprocess": "the stock client gives all in-process watches one KeyValue"}, func(x *target) {
		watches := make([]clientv3.WatchChan, 50)
		for i := range watches {
			watches[i] = x.watch("/k")
		}
		secrets := []string{"short", strings.Repeat("long", kib), "in the backlog"}
		for _, secret := range secrets {
			x.put("/k", secret)
		}
		for _, ch := range watches {
			for i, ev := range events(x.T, ch, len(secrets)) {
				require.Equal(x, "/k "+secrets[i], fmt.Sprintf("%s %s", ev.Kv.Key, ev.Kv.Value))
				clear(ev.Kv.Key)
				clear(ev.Kv.Value)
			}
		}
	})
}

func TestTheBudgetCountsEachUnreadCopyOnce(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const twins, size = 10, 100 * kib
		c := embedtest.Start(t)
		_, w := connect(t, c, nil)
		for range twins {
			w.Watch(t.Context(), "/k")
		}
		fill(t, c.Client(), "/k", 1, size)
		eventually(t, "the copies to be counted", func() bool { return w.Stats().BacklogBytes >= twins*size })
		require.Less(t, w.Stats().BacklogBytes, int64((twins+1)*size))
	})
}

func TestWithoutSharingEveryWatchHasItsOwnWatcherAndBytes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		remote, _ := connect(t, c, nil, watchstream.WithoutSharing())
		for _, cli := range []*clientv3.Client{remote, inprocess.NewClient(c.Member(0).Server(), watchstream.WithoutSharing())} {
			vandal, victim := cli.Watch(t.Context(), "/k"), cli.Watch(t.Context(), "/k")
			require.NoError(t, c.WaitWatchers(bounded(t), 2))
			put(t, cli, "/k", "value")
			clear(events(t, vandal, 1)[0].Kv.Value)
			require.Equal(t, "value", string(events(t, victim, 1)[0].Kv.Value))
			require.NoError(t, cli.Watcher.Close())
		}
	})
}

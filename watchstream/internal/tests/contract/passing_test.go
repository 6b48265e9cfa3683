package contract

import (
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// A watch that cannot be opened on another member stays on its old stream, as with the stock client.

// idleOnAFollower is a client with an idle watch on one member of three, while another key is written.
type idleOnAFollower struct {
	cluster *embedtest.Cluster
	watcher *watchstream.Watcher
	ch      clientv3.WatchChan
	// member and link are where the watch is. writer does not use them.
	member *embedtest.Member
	link   *embedtest.Link
	writer *clientv3.Client
}

func watchIdly(t *testing.T, m maker, opts ...embedtest.Option) *idleOnAFollower {
	c := embedtest.Start(t, append(opts, embedtest.WithMembers(3))...)
	ls := linksTo(t, c, 3)
	x := &idleOnAFollower{cluster: c}
	cfg := configOf(c, ls.option)
	if m == throughOurProxy {
		front := proxy.Start(t, cfg.Endpoints, serve.ProxyConfig{})
		cfg.Endpoints, x.watcher = []string{front.Endpoint}, front.Watcher
		x.ch = byStock.client(t, cfg).Watch(t.Context(), "/idle")
	} else {
		x.watcher = watcherOf(m.client(t, cfg))
		x.ch = x.watcher.Watch(t.Context(), "/idle")
	}
	i := ls.index(t, x.info(t, "/idle").Member)
	x.member, x.link = c.Member(i), ls[i]
	x.member.Lag(time.Nanosecond) // which makes it a follower
	x.member.Lag(0)
	var err error
	x.writer, err = c.NewClient(embedtest.Via(slices.Delete(c.Endpoints(), i, i+1)...))
	require.NoError(t, err)
	var writing sync.WaitGroup
	t.Cleanup(writing.Wait)
	writing.Go(func() {
		for t.Context().Err() == nil {
			_, _ = x.writer.Put(t.Context(), "/other", "")
			time.Sleep(100 * time.Millisecond)
		}
	})
	time.Sleep(time.Second)
	return x
}

func (x *idleOnAFollower) info(t *testing.T, key string) watchstream.WatchInfo {
	t.Helper()
	for info := range x.watcher.Watches() {
		if info.Key == key {
			return info
		}
	}
	t.Fatalf("there is no watch of %s", key)
	return watchstream.WatchInfo{}
}

// compact does not wait for the watch's member, as Cluster.Compact would.
func (x *idleOnAFollower) compact(t *testing.T) {
	t.Helper()
	_, err := x.writer.Compact(bounded(t), put(t, x.writer, "/other", ""))
	require.NoError(t, err)
}

func (x *idleOnAFollower) requireStalled(t *testing.T) {
	t.Helper()
	require.Equal(t, watchstream.Stalled, x.info(t, "/idle").State)
	require.Equal(t, 1, x.watcher.Stats().StalledStreams)
}

func (x *idleOnAFollower) requireGoesOn(t *testing.T) {
	t.Helper()
	expect(t, x.ch, put(t, x.writer, "/idle", ""))
	eventually(t, "the stall to end", func() bool { return x.watcher.Stats().StalledStreams == 0 })
	require.Equal(t, watchstream.Connected, x.info(t, "/idle").State)
}

func TestLongAnIdleWatchOutlivesAPartitionWithACompactionInIt(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		x := watchIdly(t, m)
		x.member.Partition()
		time.Sleep(time.Second)
		x.compact(t)
		time.Sleep(5 * time.Second)
		x.requireStalled(t)
		x.member.Heal()
		x.requireGoesOn(t)
	})
}

func TestLongAnIdleWatchOutlivesALongPauseOfItsLinkJustAfterACompaction(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		x := watchIdly(t, m)
		x.compact(t)
		x.link.Blackhole()
		time.Sleep(16 * time.Second)
		x.requireStalled(t)
		x.link.Heal()
		x.requireGoesOn(t)
	})
}

func TestAnIdleWatchThroughOurProxyOutlivesAPauseWithAnExpiredToken(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const ttl = 2 * time.Second
		x := watchIdly(t, throughOurProxy, embedtest.WithJWT(ttl))
		time.Sleep(2 * ttl)
		x.compact(t)
		x.link.Blackhole()
		time.Sleep(5 * time.Second)
		x.requireStalled(t)
		x.link.Heal()
		x.requireGoesOn(t)
	})
}

func TestLongAWatchThatCanMoveDoesNotWaitForOneThatCannotWhichEndsAfterAMinute(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		x := watchIdly(t, m)
		x.compact(t)
		recent := x.watcher.Watch(t.Context(), "/recent")
		x.link.Blackhole()
		failed, moved := time.Now(), within(t, healingTime)
		expect(t, recent, put(t, x.writer, "/recent", ""))
		moved()

		time.Sleep(time.Until(failed.Add(time.Minute)))
		x.requireStalled(t)
		require.Equal(t, watchstream.Connected, x.info(t, "/recent").State)
		requireSame(t, rpctypes.ErrCompacted, ending(t, x.ch))
		require.Less(t, time.Since(failed), time.Minute+healingTime)
		require.Zero(t, x.watcher.Stats().StalledStreams)
		expect(t, recent, put(t, x.writer, "/recent", ""))
	})
}

// While nothing can be reached, the old stream is a watch's best hope, however long that lasts.
func TestAnIdleWatchOutlivesALongPauseOfAllLinks(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		ls := linksTo(t, c, 2)
		ch := m.client(t, configOf(c, ls.option)).Watch(t.Context(), "/idle")
		time.Sleep(time.Second)
		for _, l := range ls {
			l.Blackhole()
		}
		fill(t, c.Client(), "/other", 3, 0)
		compact(t, c)
		time.Sleep(3 * time.Minute)
		for _, l := range ls {
			l.Heal()
		}
		expect(t, ch, put(t, c.Client(), "/idle", ""))
	})
}

// On an older server no progress moves the cursor of an idle watch, so any compaction keeps it from moving.
func TestOnAnyServerAnIdleWatchOutlivesAPauseLongAfterACompaction(t *testing.T) {
	skip := except{"inprocess": "it has no link", "kine": "it compacts only by itself"}
	eachTarget(t, []string{"ours"}, skip, func(x *target) {
		const timeout = 300 * time.Millisecond
		w := install(x.T, x.cli, watchstream.WithStallTimeout(timeout))
		ch := w.Watch(x.Context(), "/idle")
		for range 3 {
			x.put("/other", "")
		}
		x.compact(x.put("/other", ""))
		time.Sleep(timeout)

		x.link.Freeze()
		eventually(x.T, "an attempt to move", func() bool { return w.Stats().Reconnects > 0 })
		time.Sleep(3 * timeout) // in which the server refuses it
		x.link.Heal()
		expect(x.T, ch, x.put("/idle", ""))
	})
}

package api

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

func eventually(t *testing.T, check func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, patience, 20*time.Millisecond)
}

// put writes to key n times, and returns the last revision.
func put(t *testing.T, c *embedtest.Cluster, key, value string, n int) (revision int64) {
	t.Helper()
	for range n {
		resp, err := c.Client().Put(t.Context(), key, value)
		require.NoError(t, err)
		revision = resp.Header.Revision
	}
	return revision
}

func drain(ch clientv3.WatchChan) {
	for range ch {
	}
}

// awaitState returns the watch of key once it is in that state.
func awaitState(t *testing.T, w *watchstream.Watcher, key string, state watchstream.State) (found watchstream.WatchInfo) {
	t.Helper()
	eventually(t, func(t *assert.CollectT) {
		for info := range w.Watches() {
			if info.Key == key {
				found = info
			}
		}
		assert.Equal(t, state.String(), found.State.String())
	})
	return found
}

func TestOneUnreadWatchOfFiveStandsOut(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		w := newWatcher(t, c)
		for range 4 {
			go drain(w.Watch(t.Context(), "/jobs/", clientv3.WithPrefix()))
		}
		unread := w.Watch(t.Context(), "/jobs/1")
		began := time.Now()
		last := put(t, c, "/jobs/1", "", 100)

		member := c.Member(0).Endpoint()
		read := watchstream.WatchInfo{Key: "/jobs/", RangeEnd: "/jobs0", State: watchstream.Connected, Member: member, Revision: last}
		var stuck watchstream.WatchInfo
		eventually(t, func(t *assert.CollectT) {
			all := slices.SortedFunc(w.Watches(), func(a, b watchstream.WatchInfo) int { return strings.Compare(a.Key, b.Key) })
			require.Len(t, all, 5)
			require.Equal(t, slices.Repeat([]watchstream.WatchInfo{read}, 4), all[:4])
			stuck = all[4]
			require.Equal(t, 100, stuck.BacklogEvents)
		})
		require.Equal(t, last, stuck.Revision)
		require.Positive(t, stuck.BacklogBytes)
		require.Positive(t, stuck.OldestUnread)
		require.Less(t, stuck.OldestUnread, time.Since(began))
		time.Sleep(time.Second)
		require.Equal(t, stuck.OldestUnread+time.Second, w.Stats().OldestUnread)

		go drain(unread)
		eventually(t, func(t *assert.CollectT) { assert.Zero(t, w.Stats().OldestUnread) })
		require.NoError(t, w.Close())
		require.Empty(t, slices.Collect(w.Watches()))
	})
}

func TestAWatchShowsEachStateOfItsLife(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		link, err := c.Member(0).NewLink()
		require.NoError(t, err)
		cli, err := c.NewClient(embedtest.Via(link.Endpoint()))
		require.NoError(t, err)
		w, err := watchstream.New(cli, watchstream.WithBacklogBudget(1), watchstream.WithStallTimeout(0))
		require.NoError(t, err)
		cli.Watcher = w

		link.Blackhole()
		opened := make(chan clientv3.WatchChan)
		go func() { opened <- w.Watch(t.Context(), "/k") }()
		require.Equal(t, watchstream.WatchInfo{Key: "/k", State: watchstream.Opening}, awaitState(t, w, "/k", watchstream.Opening))
		link.Heal()
		ch := <-opened
		require.Equal(t, link.Endpoint(), awaitState(t, w, "/k", watchstream.Connected).Member)

		link.Blackhole()
		link.Drop()
		require.Empty(t, awaitState(t, w, "/k", watchstream.Reconnecting).Member)
		link.Heal()
		awaitState(t, w, "/k", watchstream.Connected)

		eventually(t, func(ct *assert.CollectT) {
			put(t, c, "/k", "", 1)
			assert.Positive(ct, w.Stats().PausedWatches)
		})
		require.Positive(t, awaitState(t, w, "/k", watchstream.Paused).BacklogEvents)
		go drain(ch)
		awaitState(t, w, "/k", watchstream.Connected)

		first := put(t, c, "/large", strings.Repeat("v", 1<<20), 1)
		link.SetRate(10_000)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		w.Watch(ctx, "/large", clientv3.WithRev(first))
		require.Equal(t, first-1, awaitState(t, w, "/large", watchstream.CatchingUp).Revision)
	})
}

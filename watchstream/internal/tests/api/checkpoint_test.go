package api

import (
	"context"
	"os"
	"regexp"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

func next(t *testing.T, ch clientv3.WatchChan) (resp clientv3.WatchResponse) {
	t.Helper()
	select {
	case resp = <-ch:
		require.NoError(t, resp.Err())
	case <-time.After(patience):
		require.FailNow(t, "no response came")
	}
	return resp
}

// awaitCheckpoint reads ch up to a notice at that revision, and returns it with the number of events before it.
func awaitCheckpoint(t *testing.T, ch clientv3.WatchChan, revision int64) (saved Checkpoint, events int) {
	t.Helper()
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		resp := next(t, ch)
		require.GreaterOrEqual(t, resp.Header.Revision, saved.Revision)
		for _, ev := range resp.Events {
			require.Greater(t, ev.Kv.ModRevision, saved.Revision, "a checkpoint came before an event that it covers")
			events++
		}
		if saved = (Checkpoint{resp.Header.ClusterId, resp.Header.Revision}); resp.IsProgressNotify() && saved.Revision == revision {
			return saved, events
		}
	}
	require.FailNow(t, "the checkpoints stayed behind", "at %d, not %d", saved.Revision, revision)
	return saved, events
}

func TestCheckpointsReachTwinsAndRidersThatAskAndNoOthers(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		w := newWatcher(t, c, watchstream.WithCheckpoints(), watchstream.WithSharedPrefix("/a/"))
		without := newWatcher(t, c)
		notify := clientv3.WithProgressNotify()
		unasked := []clientv3.WatchChan{w.Watch(t.Context(), "/a/", clientv3.WithPrefix(), clientv3.WithFilterDelete()), without.Watch(t.Context(), "/b", notify)}
		rider := w.Watch(t.Context(), "/a/1", notify, clientv3.WithFilterDelete())
		quiet := []clientv3.WatchChan{w.Watch(t.Context(), "/b", notify), w.Watch(t.Context(), "/b", notify)}
		require.Equal(t, 2, w.Stats().Feeds)

		put(t, c, "/a/1", "", 50)
		last := put(t, c, "/elsewhere", "", 5)
		for range 3 { // they go on while nothing is written
			for _, ch := range quiet {
				awaitCheckpoint(t, ch, last)
			}
		}
		_, events := awaitCheckpoint(t, rider, last)
		require.Equal(t, 50, events)
		for n := 0; n < 50; {
			resp := next(t, unasked[0])
			require.NotEmpty(t, resp.Events)
			n += len(resp.Events)
		}
		require.Empty(t, unasked[0])
		require.Empty(t, unasked[1])
	})
}

func TestCheckpointsNeedTheRefresh(t *testing.T) {
	_, err := watchstream.NewClient(clientv3.Config{}, watchstream.WithCursorRefresh(0), watchstream.WithCheckpoints())
	require.ErrorContains(t, err, "WithCursorRefresh(0)")
}

// Checkpoint is saved together with the consumer's own state.
type Checkpoint struct {
	ClusterID uint64
	Revision  int64
}

// canResume reports false if the cluster is not the one that saved came from, or has lost revisions.
func canResume(ctx context.Context, cli *clientv3.Client, prefix string, saved Checkpoint) (bool, error) {
	// Not WithSerializable: a member that lags would look like one that was restored.
	resp, err := cli.Get(ctx, prefix, clientv3.WithCountOnly())
	if err != nil {
		return false, err
	}
	return resp.Header.ClusterId == saved.ClusterID && resp.Header.Revision >= saved.Revision, nil
}

func TestTheManualHasTheCheckThatIsTestedHere(t *testing.T) {
	source, err := os.ReadFile("checkpoint_test.go")
	require.NoError(t, err)
	page, err := os.ReadFile("../../../../docs/checkpoints.md")
	require.NoError(t, err)
	check := regexp.MustCompile(`(?ms)^// Checkpoint is .*?^func canResume.*?^}`).Find(source)
	require.NotEmpty(t, check)
	require.Contains(t, string(page), string(check))
}

func TestResumingFromACheckpoint(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var w *watchstream.Watcher
		restart := func(after int64) clientv3.WatchChan {
			if w != nil {
				require.NoError(t, w.Close())
			}
			w = newWatcher(t, c, watchstream.WithCheckpoints())
			return w.Watch(t.Context(), "/a/", clientv3.WithPrefix(), clientv3.WithProgressNotify(), clientv3.WithRev(after+1))
		}
		resumable := func(saved Checkpoint) (ok bool) {
			eventually(t, func(ct *assert.CollectT) { // the client may still be reconnecting
				var err error
				ok, err = canResume(t.Context(), c.Client(), "/a/", saved)
				assert.NoError(ct, err)
			})
			return ok
		}
		backup, err := c.Snapshot(t.Context())
		require.NoError(t, err)

		// An idle consumer outlives a compaction and a restart.
		saved, _ := awaitCheckpoint(t, restart(1), put(t, c, "/elsewhere", "", 10))
		_, err = c.Compact(t.Context())
		require.NoError(t, err)
		missed := put(t, c, "/a/1", "", 1)
		require.True(t, resumable(saved))
		saved, events := awaitCheckpoint(t, restart(saved.Revision), missed)
		require.Equal(t, 1, events)
		require.NoError(t, w.Close())

		// After a restore, only the check stands between it and a silent gap.
		require.NoError(t, c.Restore(t.Context(), backup))
		require.False(t, resumable(saved))
		unchecked := restart(saved.Revision)
		last := put(t, c, "/a/1", "", 20)
		_, events = awaitCheckpoint(t, unchecked, last)
		require.Equal(t, int(last-saved.Revision), events)
		require.Less(t, events, 20)
		require.True(t, resumable(saved), "the limit that the manual states: new writes have hidden the restore")
		require.NoError(t, w.Close())

		require.NoError(t, c.Replace(t.Context()))
		require.False(t, resumable(Checkpoint{saved.ClusterID, 1}))
	})
}

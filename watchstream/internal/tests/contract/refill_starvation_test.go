package contract

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// etcd answers no progress request while any watch of the stream is catching up, and with a
// steady flow of short replays one always is.
func TestAPausedWatchResumesBesideAFlowOfReplays(t *testing.T) {
	c := embedtest.Start(t)
	cli, w := connect(t, c, nil, watchstream.WithBacklogBudget(64<<10))
	slow := w.Watch(t.Context(), "/slow")
	w.Watch(t.Context(), "/idle")
	old := put(t, cli, "/old", "v")
	var revisions []int64
	for range 40 {
		revisions = append(revisions, put(t, cli, "/slow", strings.Repeat("x", 8<<10)))
	}
	eventually(t, "the pause", func() bool { return w.Stats().PausedWatches == 1 })

	ctx, stop := context.WithTimeout(t.Context(), 8*time.Second)
	var replays sync.WaitGroup
	defer replays.Wait()
	defer stop()
	replays.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
			replays.Go(func() {
				ctx, cancel := context.WithCancel(ctx)
				defer cancel()
				<-w.Watch(ctx, "/old", clientv3.WithRev(old))
			})
		}
	})
	time.Sleep(2 * time.Second)

	began := time.Now()
	expect(t, slow, revisions...)
	require.Less(t, time.Since(began), 3*time.Second)
}

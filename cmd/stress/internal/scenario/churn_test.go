package scenario

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// A tailless Watcher delivers nothing on the first watch of one key, so that no
// later event shows the gap.
type tailless struct {
	clientv3.Watcher
	key    string
	struck atomic.Bool
}

func (w *tailless) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	if key == w.key && !w.struck.Swap(true) {
		key += "/never written"
	}
	return w.Watcher.Watch(ctx, key, opts...)
}

func TestEventsLostAtTheEndOfAReplacedWatchFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		run := conductOnOneMember(t, result.Parameters{Watches: churners + 4, Keys: 1, Rate: 100}, func(r *rig) error {
			require.NoError(t, r.connect(nil))
			flaw := &tailless{Watcher: r.subject, key: r.loadKey(0)}
			flaw.struck.Store(true)
			r.watcher = flaw
			replaced, err := r.startChurn()
			require.NoError(t, err)
			// The first watches may be replaced before anything is written, so a later one is struck.
			require.NoError(t, r.await("", func() int { return r.kept - int(replaced.Load()) }, neverOpened))
			flaw.struck.Store(false)
			return r.await("", func() int { return 3*r.kept - int(replaced.Load()) }, neverOpened)
		})
		require.Equal(t, result.Fail, run.Verdict, run.Reason)
		require.Positive(t, run.Lost)
	})
}

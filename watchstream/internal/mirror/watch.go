package mirror

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// openGrace is how long a watch that has ended may go on opening. etcd's
// Watcher never closes the stream of a watch that is cancelled half open.
const openGrace = time.Second

// A watch is one call of Watch.
type watch struct {
	ctx      context.Context
	end      context.CancelCauseFunc
	progress *progress
}

func newWatch(ctx context.Context, r *remote, stream string) *watch {
	w := &watch{}
	w.ctx, w.end = context.WithCancelCause(onStream(ctx, stream))
	w.progress = newProgress(w.ctx, r)
	return w
}

// open watches the prefix from a revision until w ends.
func (w *watch) open(r *remote, revision int64) clientv3.WatchChan {
	ctx, cancel := context.WithCancel(context.WithoutCancel(w.ctx))
	opened := make(chan struct{})
	defer close(opened)
	context.AfterFunc(w.ctx, func() {
		defer cancel()
		select {
		case <-opened:
		case <-time.After(openGrace):
		}
	})
	// The first response names the member, even if the prefix stays quiet.
	return r.watcher.Watch(ctx, r.start, clientv3.WithRange(r.end), clientv3.WithRev(revision), clientv3.WithCreatedNotify())
}

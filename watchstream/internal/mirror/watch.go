package mirror

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// openGrace is how long a watch that has ended may go on opening. etcd's
	// Watcher never closes the stream of a watch that is cancelled half open.
	openGrace = time.Second

	probeTimeout = time.Second
	// While progress goes unanswered, it is requested only unansweredLimit
	// times in each probeInterval: grpc-proxy logs an error for every request.
	probeInterval   = 30 * time.Second
	unansweredLimit = 8
)

// A watch is one call of Watch, and what is known of the progress on its stream.
type watch struct {
	ctx context.Context
	end context.CancelCauseFunc

	// honest is set once the server is known not to let progress overtake events.
	honest atomic.Bool
	// answered is set once progress has arrived.
	answered atomic.Bool

	// Only the goroutine of chase uses the rest.
	nextProbe  time.Time
	unanswered int
}

func newWatch(ctx context.Context, stream string) *watch {
	w := &watch{}
	w.ctx, w.end = context.WithCancelCause(onStream(ctx, stream))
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
	return r.watcher.Watch(ctx, r.start, clientv3.WithRange(r.end), clientv3.WithRev(revision))
}

// requestProgress asks for progress if it can be trusted and may be answered.
// Where it can overtake events it is not even requested, because etcd's own
// Watcher would resume from it and lose them.
func (w *watch) requestProgress(r *remote) {
	if !w.answered.Load() {
		if time.Now().After(w.nextProbe) {
			w.nextProbe, w.unanswered = time.Now().Add(probeInterval), 0
			if !w.honest.Load() && !r.overtaken.Load() {
				w.probe(r)
			}
		}
		if !w.honest.Load() || w.unanswered == unansweredLimit {
			return
		}
		w.unanswered++
	}
	if w.ctx.Err() != nil {
		return // etcd's Watcher would open a stream for the request, and never close it.
	}
	ctx, cancel := context.WithTimeout(w.ctx, probeTimeout)
	defer cancel()
	_ = r.watcher.RequestProgress(ctx) // A failure is as good as silence, which the chaser expects.
}

// probe finds out whether the server's progress can be trusted, as it can from
// etcd 3.4.38, 3.5.24 and 3.6.6. It opens a watch that needs no permission and that
// every release refuses: older ones for its empty range, and these for its revision.
// It has its own stream because etcd's Watcher passes a refusal on to the other
// watches of a stream.
func (w *watch) probe(r *remote) {
	// Ending w must not cancel the probe half open: see openGrace.
	ctx, cancel := context.WithTimeout(onStream(context.WithoutCancel(w.ctx), uniqueStream()), probeTimeout)
	defer cancel()
	key := r.start + "?" // never "\x00", which as an end means no bound
	resp := <-r.watcher.Watch(ctx, key, clientv3.WithRange(key), clientv3.WithRev(-1))
	w.honest.Store(resp.CompactRevision == 0 && errors.Is(resp.Err(), rpctypes.ErrCompacted))
	if ctx.Err() != nil || errors.Is(resp.Err(), rpctypes.ErrNoLeader) {
		w.nextProbe = time.Now().Add(2 * probeTimeout) // Nothing was learned.
	}
}

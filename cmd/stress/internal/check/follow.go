package check

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// progressPause is the wait before asking again. etcd drops a request that finds a watcher catching up.
const progressPause = 500 * time.Millisecond

// follow is the third step. Without writes, only progress is left to check.
func (e *endpoint) follow(ctx context.Context, prefix string, writes []write) {
	if e.watch == nil || e.failure != nil {
		return
	}
	began := time.Now()
	if len(writes) > 0 {
		slowest, err := e.watch.expect(ctx, writes, "a live watch")
		if err != nil {
			e.record(err, delivering, began)
			return
		}
		e.eventTime = new(result.InMillis(slowest))

		began = time.Now()
		if err := e.replay(ctx, prefix, writes); errors.Is(err, errCompacted) {
			e.note("Its history went unchecked, because it was compacted during the check.")
		} else if err != nil {
			e.record(err, replaying, began)
			return
		}
	}
	// grpc-proxy never answers, and logs an error for each request.
	if e.server != foreign {
		began = time.Now()
		e.record(e.watch.awaitProgress(ctx, writes), reporting, began)
	}
}

func (e *endpoint) replay(ctx context.Context, prefix string, writes []write) error {
	w, err := e.openWatch(ctx, ctx, prefix, writes[0].revision)
	if err != nil {
		return err
	}
	defer w.close()
	_, err = w.expect(ctx, writes, "a watch from a past revision")
	return err
}

// expect reads one event for each write, in order, and returns the longest delay of any.
func (w *watch) expect(ctx context.Context, writes []write, name string) (slowest time.Duration, err error) {
	for due := 0; due < len(writes); {
		a, err := w.nextLive(ctx)
		if err != nil {
			return 0, err
		}
		for _, ev := range a.Events {
			i := indexOf(writes, ev)
			switch {
			case i < 0: // a write that returned an error, and happened all the same
				continue
			case i < due:
				return 0, wrongEvents("%s got revision %d twice", name, writes[i].revision)
			case i > due:
				return 0, wrongEvents("%s got revision %d when %d was due", name, writes[i].revision, writes[due].revision)
			case ev.Type != clientv3.EventTypePut || ev.Kv.ModRevision != writes[i].revision || string(ev.Kv.Value) != value:
				return 0, wrongEvents("%s got an event that differs from the write of revision %d", name, writes[i].revision)
			}
			slowest = max(slowest, a.at.Sub(writes[i].began))
			due++
		}
	}
	return slowest, nil
}

// awaitProgress is for a watch that has had the events of all writes.
func (w *watch) awaitProgress(ctx context.Context, writes []write) error {
	for {
		w.send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}})
		pause, cancel := context.WithTimeout(ctx, progressPause)
		a, err := w.nextLive(pause)
		ranOut := pause.Err() != nil
		cancel()
		if err != nil {
			if ranOut && ctx.Err() == nil {
				continue
			}
			return err
		}
		for _, ev := range a.Events {
			if i := indexOf(writes, ev); i >= 0 && ev.Type == clientv3.EventTypePut {
				return wrongEvents("a live watch got revision %d twice", writes[i].revision)
			}
		}
		if len(a.Events) > 0 {
			continue
		}
		if told, last := a.GetHeader().GetRevision(), lastRevision(writes); told < last {
			return wrongEvents("a live watch was told of progress to revision %d after the event of %d", told, last)
		}
		return nil
	}
}

// nextLive is next, with an error for a response that ends the watch.
func (w *watch) nextLive(ctx context.Context) (arrival, error) {
	a, err := w.next(ctx)
	if err != nil {
		return a, err
	}
	return a, ending(a.WatchResponse)
}

// indexOf finds the write with the event's key, or returns -1.
func indexOf(writes []write, ev *mvccpb.Event) int {
	return slices.IndexFunc(writes, func(w write) bool { return ev.Kv != nil && w.key == string(ev.Kv.Key) })
}

func wrongEvents(format string, args ...any) error {
	return &failure{result.WrongEvents, "delivers wrong events: " + fmt.Sprintf(format, args...)}
}

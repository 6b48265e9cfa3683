package scenario

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest/history"
)

const (
	// probeInterval is the rest between the writes of each of the two probes.
	probeInterval = 5 * time.Millisecond
	// ProbeWrites is the most writes a second that the probes make together.
	ProbeWrites = int(2 * time.Second / probeInterval)
	// openers is how many Watch calls are made at a time.
	openers = 64
	// maxStampSize is the number of digits in the largest Duration.
	maxStampSize = 19
)

// stamp is the value of a timed write: the moment at which the write began.
func stamp(began time.Duration) string { return strconv.FormatInt(int64(began), 10) }

func (r *rig) putStamp(key string, began time.Duration) error {
	_, err := r.put(key, stamp(began))
	return err
}

// startProbes opens the surviving watch, and keeps both probes going to the end.
func (r *rig) startProbes() error {
	key := r.key("survivor")
	seen := func(resp clientv3.WatchResponse) {
		if rev := lastRevision(resp); rev > 0 {
			r.survivor.delivered.Store(rev)
		}
	}
	if err := r.call("A first watch never opened.", func() { r.followOn(r.life, r.watcher, key, seen) }); err != nil {
		return err
	}
	r.writers.repeat(probeInterval, func(began time.Duration) error {
		rev, err := r.put(key, stamp(began))
		if err == nil {
			r.survivor.written.Store(rev)
		}
		return err
	})
	r.probes.repeat(probeInterval, r.probeNewWatch)
	return nil
}

// probeNewWatch times a watch from before it is opened until it has delivered a write.
func (r *rig) probeNewWatch(began time.Duration) error {
	ctx, cancel := context.WithCancel(r.life)
	defer cancel()
	key := r.key("new")
	w := r.history.Watch(ctx, r.watcher, key)
	if err := context.Cause(r.ctx); err != nil {
		return err
	}
	r.signs.Add(1)
	rev, err := r.put(key, "")
	if err != nil {
		return err
	}
	for resp := range w.Chan() {
		w.Record(resp)
		if err := resp.Err(); err != nil {
			return ended(err)
		}
		if lastRevision(resp) >= rev {
			r.record.delay(&r.record.newWatch, began)
			return nil
		}
	}
	return ended(nil)
}

// follow opens a checked watch and reads it until ctx ends. It adds the number of
// events to delivered, if that is not nil.
func (r *rig) follow(ctx context.Context, key string, delivered *atomic.Int64) {
	r.followOn(ctx, r.watcher, key, countInto(delivered))
}

// followOn is follow on any Watcher. It shows each response to seen, once the
// history has it.
func (r *rig) followOn(ctx context.Context, watcher clientv3.Watcher, key string, seen func(clientv3.WatchResponse)) {
	w := r.history.Watch(ctx, watcher, key)
	r.signs.Add(1)
	go r.consume(ctx, w, seen)
}

func countInto(delivered *atomic.Int64) func(clientv3.WatchResponse) {
	return func(resp clientv3.WatchResponse) {
		if delivered != nil {
			delivered.Add(int64(len(resp.Events)))
		}
	}
}

// lastRevision is that of the last event of resp, or zero if it has none.
func lastRevision(resp clientv3.WatchResponse) int64 {
	if n := len(resp.Events); n > 0 {
		return resp.Events[n-1].Kv.ModRevision
	}
	return 0
}

// consume times the events whose values are stamps.
func (r *rig) consume(ctx context.Context, w *history.Watch, seen func(clientv3.WatchResponse)) {
	var err error
	for resp := range w.Chan() {
		for _, ev := range resp.Events {
			r.timeEvent(ev)
		}
		w.Record(resp)
		r.signs.Add(1)
		r.serving.Store(resp.Header.GetMemberId())
		seen(resp)
		if resp.Err() != nil {
			err = resp.Err()
		}
	}
	if ctx.Err() == nil && !r.closing.Load() {
		r.abort(ended(err))
	}
}

func (r *rig) timeEvent(ev *clientv3.Event) {
	if len(ev.Kv.Value) > maxStampSize {
		return
	}
	if began, err := strconv.ParseInt(string(ev.Kv.Value), 10, 64); err == nil {
		r.record.delay(&r.record.delivery, time.Duration(began))
	}
}

func ended(err error) fault {
	if err == nil {
		return "A watch was closed, without an error, although nobody had cancelled it."
	}
	return fault(fmt.Sprintf("A watch ended although nobody had cancelled it: %v.", err))
}

// call awaits f, which may hang.
func (r *rig) call(complaint string, f func()) error {
	var running atomic.Int64
	running.Store(1)
	go func() {
		defer running.Store(0)
		f()
	}()
	return r.await("waiting for the client", counter(&running), func(int) string { return complaint })
}

// open calls watch with each number below n, several at a time, and times that.
func (r *rig) open(n int, watch func(i int)) error {
	var next, left, last atomic.Int64
	left.Store(int64(n))
	began := r.record.now()
	for range min(n, openers) {
		go func() {
			for i := int(next.Add(1)) - 1; i < n && r.ctx.Err() == nil; i = int(next.Add(1)) - 1 {
				watch(i)
				r.signs.Add(1)
				last.Store(int64(r.record.now()))
				left.Add(-1)
			}
		}()
	}
	if err := r.await("opening watches", counter(&left), neverOpened); err != nil {
		return err
	}
	r.run.Open = new(result.InMillis(time.Duration(last.Load()) - began))
	return nil
}

func neverOpened(n int) string { return watches(n) + " never opened." }

func neverCame(n int) string { return result.Count(n, "event", "events") + " never came." }

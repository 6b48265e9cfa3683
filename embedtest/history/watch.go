package history

import (
	"context"
	"fmt"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A Watch is one call of a Watcher's Watch method, under check. Either call
// [Watch.Drain], or read [Watch.Chan] and pass each response to [Watch.Record].
type Watch struct {
	history *History
	number  int
	ch      clientv3.WatchChan
	done    <-chan struct{} // of its context

	key, end        string
	noPut, noDelete bool
	prevKV          bool
	from            int64 // the lowest revision that it may deliver

	// The rest is guarded by history.mu.
	opened    int64 // the clock when Watch returned
	failed    bool  // it has delivered an error
	unchecked []delivery
	position
}

// A delivery is an event or a claim of progress that waits for the truth.
type delivery struct {
	change
	previous previous
	progress bool
	last     bool // it is the last event of its response
}

// Watch opens a watch on watcher, passing on all its arguments, and blocks as
// long as that does. Events outside the history's prefix are checked only for
// order, and for a PrevKv that fits the event.
func (h *History) Watch(ctx context.Context, watcher clientv3.Watcher, key string, opts ...clientv3.OpOption) *Watch {
	op := clientv3.OpGet(key, opts...)
	w := &Watch{
		history: h, done: ctx.Done(), opened: never,
		key: string(op.KeyBytes()), end: string(op.RangeBytes()), from: op.Rev(),
	}
	if len(opts) > 0 {
		w.noPut, w.noDelete = flag(&op, "filterPut"), flag(&op, "filterDelete")
		w.prevKV = flag(&op, "prevKV")
	}

	h.mu.Lock()
	h.tally.watches++
	w.number = h.tally.watches
	if w.from > 0 {
		w.anchored, w.cursor = true, w.from-1
	} else if w.cursor = h.truth.latest; h.strictOpening {
		w.from = w.cursor + 1
	}
	h.watches[w] = struct{}{}
	h.mu.Unlock()

	ch := watcher.Watch(ctx, key, opts...)

	h.mu.Lock()
	defer h.mu.Unlock()
	w.ch, w.opened = ch, h.truth.tick()
	return w
}

// Chan returns the Watcher's own channel.
func (w *Watch) Chan() clientv3.WatchChan { return w.ch }

// Drain records every response until the channel closes. It returns the error
// that ended the watch, if any.
func (w *Watch) Drain() (err error) {
	for resp := range w.ch {
		w.Record(resp)
		if err == nil {
			err = resp.Err()
		}
	}
	return err
}

// Record takes the watch's next response. It keeps no part of it.
func (w *Watch) Record(resp clientv3.WatchResponse) {
	h := w.history
	h.mu.Lock()
	defer h.mu.Unlock()

	queued := len(w.unchecked)
	for _, ev := range resp.Events {
		w.queue(ev)
	}
	if n := len(w.unchecked); n > queued {
		w.unchecked[n-1].last = true
	}
	if resp.Err() != nil {
		w.failed = true
	} else if resp.IsProgressNotify() || h.strictHeaders && len(resp.Events) > 0 {
		claim := change{rev: resp.Header.GetRevision(), clock: h.truth.clock}
		w.unchecked = append(w.unchecked, delivery{change: claim, progress: true})
	}
	if w.check(); len(w.unchecked) > 0 {
		h.watches[w] = struct{}{} // a cancelled watch may have been dropped already
	}
}

// queue makes the checks that need no truth, and keeps ev for the others.
func (w *Watch) queue(ev *clientv3.Event) {
	h := w.history
	h.tally.events++
	if ev == nil || ev.Kv == nil {
		w.violate(Phantom, change{}, "has no key-value pair")
		return
	}
	c := change{key: w.key, rev: ev.Kv.ModRevision, deleted: ev.Type == clientv3.EventTypeDelete, clock: h.truth.clock}
	if string(ev.Kv.Key) != w.key { // most watches are of one key, which need not be copied
		c.key = string(ev.Kv.Key)
	}
	if !c.deleted {
		c.value = hash(ev.Kv.Value)
	}
	switch {
	case !w.wants(c):
		w.violate(Unwanted, c, "is outside the watch's range or filters")
	case c.rev < w.from:
		w.violate(Early, c, "is from before the watch's start")
	default:
		w.unchecked = append(w.unchecked, delivery{change: c, previous: w.history.previousOf(ev)})
	}
}

func (w *Watch) wants(c change) bool {
	switch {
	case c.deleted && w.noDelete, !c.deleted && w.noPut:
		return false
	case w.end == "":
		return c.key == w.key
	default:
		return c.key >= w.key && (w.end == "\x00" || c.key < w.end)
	}
}

func (w *Watch) finished() bool {
	select {
	case <-w.done:
		return true
	default:
		return w.failed
	}
}

// String names the watch as violations do: by its number, from 1 in the order
// of opening, and its range.
func (w *Watch) String() string {
	if w.end == "" {
		return fmt.Sprintf("watch %d of %q", w.number, w.key)
	}
	return fmt.Sprintf("watch %d of [%q, %q)", w.number, w.key, w.end)
}

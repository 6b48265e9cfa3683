// Package history checks what watches deliver against etcd's guarantees.
//
//	Ordered    events come in revision order                    Reordered
//	Unique     no event comes twice                             Repeated
//	Reliable   no event is skipped                              Lost
//	Atomic     a revision is never split across responses       Split
//	Resumable  a watch starts exactly where it was asked to     Early, Lost
//	Progress   a notice follows all events up to its revision   FalseProgress
//
// It also catches events that were not asked for, never happened or differ
// from the write, and previous values that are missing or wrong: see [Kind].
//
// Write through [History.KV], open watches with [History.Watch], and finish
// with [History.Wait]. The truth is what etcd acknowledged to the writers, and
// for a write whose outcome is unknown, what the store holds. It never comes
// from a Watcher.
//
// Responses are checked as soon as the writes up to their revision have
// returned, and are then dropped. Values are kept only as hashes. A History
// starts no goroutine and is safe for concurrent use.
package history

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// pollInterval paces Wait, so that recording a response need wake nobody.
const pollInterval = 5 * time.Millisecond

// A History is the record of one run over the keys under one prefix.
//
// Every change to those keys must go through [History.KV], so none may have a
// lease that ends. Anybody may write elsewhere. A History does not carry over a
// restore or a replacement of the cluster.
type History struct {
	// compacted is the highest revision that a recorded compaction has named.
	compacted atomic.Int64

	store         clientv3.KV
	prefix        string
	strictOpening bool
	strictHeaders bool

	mu      sync.Mutex
	truth   truth
	watches map[*Watch]struct{} // those that are open or have responses to check
	tally   tally
	ceiling ceiling
}

// A ceiling is a revision that the store had not passed at a moment of truth.clock.
type ceiling struct {
	rev   int64
	clock int64
}

// An Option turns on a check that etcd and its stock client do not always pass.
type Option func(*History)

// WithStrictOpening reports as [Early] a write that was acknowledged before a
// watch without a start revision was opened. A member that lags its cluster
// delivers such writes, so use it with one member.
func WithStrictOpening() Option { return func(h *History) { h.strictOpening = true } }

// WithStrictHeaders takes the header of a response with events as a progress
// notice, as a caller who resumes from it does. The stock client fails this
// while it catches up.
func WithStrictHeaders() Option { return func(h *History) { h.strictHeaders = true } }

// New starts a history of the keys under prefix at the store's current
// revision. It only reads from store.
func New(ctx context.Context, store clientv3.KV, prefix string, opts ...Option) (*History, error) {
	if cli, isClient := store.(*clientv3.Client); store == nil || isClient && cli == nil {
		return nil, errors.New("history: the store is nil; pass a client of the cluster")
	}
	h := &History{store: store, prefix: prefix, watches: map[*Watch]struct{}{}}
	for _, opt := range opts {
		if opt == nil {
			return nil, errors.New("history: nil Option")
		}
		opt(h)
	}
	rev, err := h.readRevision(ctx)
	if err != nil {
		return nil, err
	}
	h.truth = newTruth(rev)
	return h, nil
}

// Sync asks the store what became of the writes that failed, since they may
// have happened all the same. Checking stops at such a write until then, so a
// long run calls Sync every so often, and before it compacts. Events at a
// revision that was compacted first are counted in [Report.Unverified].
//
// Its error is about reading the store, and a later call picks up from there.
func (h *History) Sync(ctx context.Context) error {
	_, err := h.sync(ctx)
	return err
}

func (h *History) sync(ctx context.Context) (current int64, err error) {
	h.mu.Lock()
	asked := h.truth.tick()
	h.mu.Unlock()
	if current, err = h.readRevision(ctx); err != nil {
		return 0, err
	}
	h.mu.Lock()
	h.truth.reach(current)
	h.ceiling = ceiling{current, asked}
	h.mu.Unlock()
	return current, h.resolveThrough(ctx, current)
}

// Wait waits until every open watch has received all that was written before
// the call. Whatever is still missing when ctx ends is [Lost], so give ctx a
// deadline. It returns [Report.Err] of the whole run, or why it could not tell.
//
// A watch is open until its context ends or it delivers an error. Call Wait
// before closing the Watcher.
func (h *History) Wait(ctx context.Context) error {
	behind := h.openWatches()
	target, err := h.awaitTruth(ctx)
	if err != nil {
		return errors.Join(err, h.Report().Err())
	}
	caughtUp := func(w *Watch) bool {
		h.mu.Lock()
		defer h.mu.Unlock()
		w.check()
		// A watch that shares ctx ends with it, and that is no excuse.
		return w.finished() && ctx.Err() == nil || w.firstOwed() > target
	}
	for {
		if behind = slices.DeleteFunc(behind, caughtUp); len(behind) == 0 || !pause(ctx) {
			break
		}
	}
	for _, w := range behind {
		h.mu.Lock()
		w.check()
		w.loseThrough(target, "had not come when the wait ended")
		h.mu.Unlock()
	}
	return h.Report().Err()
}

func (h *History) openWatches() []*Watch {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(h.watches)), (*Watch).finished)
}

// awaitTruth returns the store's current revision, once all up to it is known.
func (h *History) awaitTruth(ctx context.Context) (int64, error) {
	target, err := h.sync(ctx)
	for ; target == 0; target, err = h.sync(ctx) {
		if !pause(ctx) {
			return 0, err
		}
	}
	for {
		err := h.resolveThrough(ctx, target)
		h.mu.Lock()
		known := h.truth.horizon >= target
		h.mu.Unlock()
		switch {
		case known:
			return target, nil
		case pause(ctx):
		case err != nil:
			return 0, err
		default:
			return 0, fmt.Errorf("history: a write has not returned: %w", ctx.Err())
		}
	}
}

// Forget lets go of finished watches, and of the writes before rev that no open
// watch is waiting for. Call it with the revision of each compaction to keep a
// long run's memory flat: of those writes only the last to each existing key is
// kept, to check previous values. A watch that later starts before rev is
// checked for order alone until it gets there.
func (h *History) Forget(rev int64) {
	h.sweep()
	h.mu.Lock()
	defer h.mu.Unlock()
	for w := range h.watches {
		rev = min(rev, w.firstOwed())
	}
	h.truth.forgetBefore(rev)
}

// Report returns the findings so far. It waits for nothing, so an event counts
// as lost only once a later one, or [History.Wait], has shown it to be.
func (h *History) Report() Report {
	h.sweep()
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.tally.report()
}

// sweep checks what can be checked and drops finished watches. It lets go of
// the lock between watches, so as not to delay the run.
func (h *History) sweep() {
	h.mu.Lock()
	watches := slices.Collect(maps.Keys(h.watches))
	h.mu.Unlock()
	for _, w := range watches {
		h.mu.Lock()
		if w.check(); w.finished() && len(w.unchecked) == 0 {
			delete(h.watches, w)
		}
		h.mu.Unlock()
	}
}

// pause reports whether ctx outlasted one poll interval.
func pause(ctx context.Context) bool {
	select {
	case <-time.After(pollInterval):
		return true
	case <-ctx.Done():
		return false
	}
}

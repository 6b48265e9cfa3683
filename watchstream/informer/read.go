package informer

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
)

// ErrOutsidePrefix is returned by Get for a key that the informer does not
// cover, about which "not found" could be false.
var ErrOutsidePrefix = errors.New("informer: the key is outside the prefix")

// Get returns a key and whether it exists, as [Informer.Snapshot] would.
func (inf *Informer) Get(ctx context.Context, key string, opts ...ReadOption) (KeyValue, bool, error) {
	s, err := inf.snapshotFor(ctx, key, opts)
	if err != nil {
		return KeyValue{}, false, err
	}
	kv, ok := s.Get(key)
	return kv, ok, nil
}

// snapshotFor returns a snapshot in which to look up key.
func (inf *Informer) snapshotFor(ctx context.Context, key string, opts []ReadOption) (*Snapshot, error) {
	if !strings.HasPrefix(key, inf.remote.prefix) {
		return nil, fmt.Errorf("%w: %q does not begin with %q", ErrOutsidePrefix, key, inf.remote.prefix)
	}
	return inf.Snapshot(ctx, opts...)
}

// Snapshot returns the prefix with every write that finished before the call,
// or with [Stale] the local copy as it is. Either way it waits for the first
// list. While etcd is unavailable, a consistent read waits until ctx ends.
func (inf *Informer) Snapshot(ctx context.Context, opts ...ReadOption) (*Snapshot, error) {
	var cfg readConfig
	if err := applyOptions(&cfg, opts); err != nil {
		return nil, err
	}
	if err := inf.WaitSynced(ctx); err != nil {
		return nil, err
	}
	if cfg.stale {
		return inf.store.current(), nil
	}
	for {
		b := inf.barriers.join()
		if err := inf.wait(ctx, b.done); err != nil {
			return nil, err
		}
		if b.err != nil {
			return nil, b.err
		}
		if s, err := inf.await(ctx, b); s != nil || err != nil {
			return s, err
		}
	}
}

// await waits for the barrier's revision. It returns nil if a new epoch begins
// first, in which that revision may mean something else.
func (inf *Informer) await(ctx context.Context, b *barrier) (*Snapshot, error) {
	for {
		v := inf.store.view.Load()
		if v.snapshot.epoch != b.epoch {
			return nil, nil
		}
		if v.snapshot.revision >= b.revision && !b.epoch.ended() {
			return v.snapshot, nil
		}
		if err := inf.wait(ctx, v.replaced); err != nil {
			return nil, err
		}
	}
}

// WaitRevision returns a snapshot at or after a revision, such as that of the
// caller's own write. The revision need not have touched the prefix, nor exist
// yet. If the copy has already reached it, etcd is not contacted.
func (inf *Informer) WaitRevision(ctx context.Context, revision int64) (*Snapshot, error) {
	if revision < 0 {
		return nil, fmt.Errorf("informer: WaitRevision(%d): the revision must not be negative", revision)
	}
	if err := inf.WaitSynced(ctx); err != nil {
		return nil, err
	}
	// No event announces a revision outside the prefix, so this polls with
	// barriers. At any time it waits for either a barrier or the next poll.
	var (
		b       *barrier
		pending <-chan struct{}
		again   <-chan time.Time
		poll    = backoff.Backoff{First: 10 * time.Millisecond, Limit: time.Second}
	)
	for {
		v := inf.store.view.Load()
		if v.snapshot.revision >= revision && !v.snapshot.epoch.ended() {
			return v.snapshot, nil
		}
		if pending == nil && again == nil {
			b = inf.barriers.join()
			pending = b.done
		}
		select {
		case <-v.replaced:
		case <-again:
			again = nil
		case <-pending:
			if b.err != nil && inf.ctx.Err() == nil {
				return nil, b.err
			}
			pending, again = nil, time.After(poll.Next())
		case <-ctx.Done():
			return nil, inf.interrupted(ctx)
		case <-inf.ctx.Done():
			return nil, inf.stopped()
		}
	}
}

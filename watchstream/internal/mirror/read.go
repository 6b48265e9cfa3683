package mirror

import (
	"context"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
)

// Latest returns the copy as it is, once the first list is complete.
func (m *Mirror) Latest(ctx context.Context) (*Snapshot, error) {
	if err := m.WaitSynced(ctx); err != nil {
		return nil, err
	}
	return m.store.current(), nil
}

// Consistent returns the prefix with every write that finished before the call. While etcd is
// unavailable, it waits until ctx ends.
func (m *Mirror) Consistent(ctx context.Context) (*Snapshot, error) {
	if err := m.WaitSynced(ctx); err != nil {
		return nil, err
	}
	for {
		b := m.barriers.join()
		if err := m.wait(ctx, b.done); err != nil {
			return nil, err
		}
		if b.err != nil {
			return nil, b.err
		}
		if s, err := m.await(ctx, b); s != nil || err != nil {
			return s, err
		}
	}
}

// await waits for the barrier's revision. It returns nil if a new epoch begins
// first, in which that revision may mean something else.
func (m *Mirror) await(ctx context.Context, b *barrier) (*Snapshot, error) {
	for {
		v := m.store.view.Load()
		if v.snapshot.epoch != b.epoch {
			return nil, nil
		}
		if v.snapshot.revision >= b.revision && !b.epoch.ended() {
			return v.snapshot, nil
		}
		if err := m.wait(ctx, v.replaced); err != nil {
			return nil, err
		}
	}
}

// WaitRevision returns a snapshot at or after a revision, such as that of the
// caller's own write. The revision need not have touched the prefix, nor exist
// yet. If the copy has already reached it, etcd is not contacted.
func (m *Mirror) WaitRevision(ctx context.Context, revision int64) (*Snapshot, error) {
	if err := m.WaitSynced(ctx); err != nil {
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
		v := m.store.view.Load()
		if v.snapshot.revision >= revision && !v.snapshot.epoch.ended() {
			return v.snapshot, nil
		}
		if pending == nil && again == nil {
			b = m.barriers.join()
			pending = b.done
		}
		select {
		case <-v.replaced:
		case <-again:
			again = nil
		case <-pending:
			if b.err != nil && m.ctx.Err() == nil {
				return nil, b.err
			}
			pending, again = nil, time.After(poll.Next())
		case <-ctx.Done():
			return nil, m.interrupted(ctx)
		case <-m.ctx.Done():
			return nil, m.stopped()
		}
	}
}

package mirror

import (
	"context"
	"iter"
	"slices"
	"time"
)

// Updates subscribes for as long as the sequence is ranged over. The first update adds every current
// key. If resyncPeriod is not zero, every key is repeated that often. The sequence ends with one error.
func (m *Mirror) Updates(ctx context.Context, resyncPeriod time.Duration) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		if err := m.subscribe(ctx, resyncPeriod, yield); err != nil {
			yield(Update{}, err)
		}
	}
}

func (m *Mirror) subscribe(ctx context.Context, resyncPeriod time.Duration, yield func(Update, error) bool) error {
	if err := m.WaitSynced(ctx); err != nil {
		return err
	}
	sub := &subscriber{wake: newBell(), behind: true, seen: &Snapshot{keys: newTree()}}
	m.store.attach(sub)
	defer m.store.detach(sub)

	var resync *time.Timer
	if resyncPeriod > 0 {
		resync = time.AfterFunc(resyncPeriod, func() { m.store.requestResync(sub) })
		defer resync.Stop()
	}
	for ctx.Err() == nil && m.ctx.Err() == nil {
		u, kind := m.store.take(sub)
		switch kind {
		case nothing:
			if err := m.wait(ctx, sub.wake); err != nil {
				return err
			}
			continue
		case queuedUpdate: // it has its changes
		case catchUp:
			u.Changes = diff(sub.seen.keys, u.Snapshot.keys)
		case resyncDue:
			u = resyncOf(sub.seen)
		}
		sub.seen = u.Snapshot
		if (u.Diff || len(u.Changes) > 0) && !yield(u, nil) {
			return nil
		}
		if kind == resyncDue {
			resync.Reset(resyncPeriod)
		}
	}
	if err := m.stopped(); err != nil {
		return err
	}
	return ctx.Err()
}

// resyncOf is given the subscriber's own last snapshot and no other store, so
// it cannot contradict a change that has been or will be delivered.
func resyncOf(seen *Snapshot) Update {
	changes := slices.AppendSeq(make([]Change, 0, seen.Len()), seen.asChanges(Resynced))
	return Update{Changes: changes, Snapshot: seen}
}

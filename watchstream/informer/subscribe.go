package informer

import (
	"context"
	"iter"
	"slices"
	"time"
)

// Updates subscribes for as long as the sequence is ranged over. The first
// update adds every current key, and each later one is a revision of the
// prefix, a difference (see [Update.Diff]) or a resync.
//
// The sequence ends with one error: ctx's, [ErrStopped] or an invalid option's.
// Each range over it is a new subscriber, which runs on the caller's goroutine.
func (inf *Informer) Updates(ctx context.Context, opts ...SubscribeOption) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		if err := inf.subscribe(ctx, opts, yield); err != nil {
			yield(Update{}, err)
		}
	}
}

// Changes is Updates, one change at a time.
func (inf *Informer) Changes(ctx context.Context, opts ...SubscribeOption) iter.Seq2[Change, error] {
	return oneByOne(ctx, inf.Updates(ctx, opts...), func(u Update) []Change { return u.Changes })
}

// oneByOne yields the changes of each update, until an error or the end of ctx.
func oneByOne[U, C any](ctx context.Context, updates iter.Seq2[U, error], changesOf func(U) []C) iter.Seq2[C, error] {
	return func(yield func(C, error) bool) {
		var none C
		for u, err := range updates {
			if err != nil {
				yield(none, err)
				return
			}
			for _, c := range changesOf(u) {
				if err := ctx.Err(); err != nil {
					yield(none, err)
					return
				}
				if !yield(c, nil) {
					return
				}
			}
		}
	}
}

func (inf *Informer) subscribe(ctx context.Context, opts []SubscribeOption, yield func(Update, error) bool) error {
	sub := &subscriber{wake: newBell(), behind: true, seen: &Snapshot{keys: newTree()}}
	if err := applyOptions(sub, opts); err != nil {
		return err
	}
	if err := inf.WaitSynced(ctx); err != nil {
		return err
	}
	inf.store.attach(sub)
	defer inf.store.detach(sub)

	var resync *time.Timer
	if sub.resyncPeriod > 0 {
		resync = time.AfterFunc(sub.resyncPeriod, func() { inf.store.requestResync(sub) })
		defer resync.Stop()
	}
	for ctx.Err() == nil && inf.ctx.Err() == nil {
		u, kind := inf.store.take(sub)
		switch kind {
		case nothing:
			if err := inf.wait(ctx, sub.wake); err != nil {
				return err
			}
			continue
		case queuedUpdate:
			u.Changes = slices.Clone(u.Changes)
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
			resync.Reset(sub.resyncPeriod)
		}
	}
	if err := inf.stopped(); err != nil {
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

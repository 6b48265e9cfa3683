package informer

import (
	"context"
	"iter"
)

// Updates subscribes for as long as the sequence is ranged over. The first
// update adds every current key, and each later one is a revision of the
// prefix, a difference (see [Update.Diff]) or a resync.
//
// The sequence ends with one error: ctx's, [ErrStopped] or an invalid option's.
// Each range over it is a new subscriber, which runs on the caller's goroutine.
func (inf *Informer) Updates(ctx context.Context, opts ...SubscribeOption) iter.Seq2[Update, error] {
	return func(yield func(Update, error) bool) {
		var cfg subscriber
		if err := applyOptions(&cfg, opts); err != nil {
			yield(Update{}, err)
			return
		}
		for u, err := range inf.mirror().Updates(ctx, cfg.resyncPeriod) {
			if !yield(updateOf(u), err) {
				return
			}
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

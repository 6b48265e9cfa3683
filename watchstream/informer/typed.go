package informer

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// Indexes name the ways to look up objects other than by key. Each function
// returns the values under which [TypedSnapshot.ByIndex] finds an object: none,
// one or several.
type Indexes[T any] map[string]func(T) []string

// A Typed is an [Informer] that also keeps each value decoded as a T, and
// indexed. Its methods are safe for concurrent use.
//
// All readers and subscribers share the objects, so none may modify what an
// object points to.
//
// A key whose value does not decode is called invalid. It is logged, has no
// object and is in no index. It never passes for deleted: Get returns a
// [DecodeError] for it, and subscribers get an [Invalid] change.
type Typed[T any] struct {
	// Informer provides Stop, Status, Synced and WaitSynced, and the same keys undecoded.
	*Informer
}

// NewTyped is [New] with a decode function, such as [JSON], and indexes, which
// may be nil.
//
// The functions are called once for each put that the informer learns of, and
// not again for a key that a new list finds unchanged. They run one at a time
// on the goroutine that updates the copy, so they must neither block nor call
// the informer.
func NewTyped[T any](ctx context.Context, cli *clientv3.Client, prefix string,
	decode func(KeyValue) (T, error), indexes Indexes[T], opts ...Option,
) (*Typed[T], error) {
	if decode == nil {
		return nil, errors.New("informer: the decode function is nil: pass one such as informer.JSON")
	}
	for name, values := range indexes {
		if name == "" || values == nil {
			return nil, fmt.Errorf("informer: index %q: an index needs a name and a function", name)
		}
	}
	inf, err := start(ctx, cli, prefix, newCatalog(decode, maps.Clone(indexes)), opts)
	if err != nil {
		return nil, err
	}
	return &Typed[T]{inf}, nil
}

// Get is [Informer.Get] with the object. For an invalid key it returns a [DecodeError].
func (t *Typed[T]) Get(ctx context.Context, key string, opts ...ReadOption) (Item[T], bool, error) {
	s, err := t.snapshotFor(ctx, key, opts)
	if err != nil {
		return Item[T]{}, false, err
	}
	return typedSnapshot[T](s).Get(key)
}

// Snapshot is [Informer.Snapshot] with objects and indexes.
func (t *Typed[T]) Snapshot(ctx context.Context, opts ...ReadOption) (*TypedSnapshot[T], error) {
	s, err := t.Informer.Snapshot(ctx, opts...)
	return typedSnapshot[T](s), err
}

// WaitRevision is [Informer.WaitRevision] with objects and indexes.
func (t *Typed[T]) WaitRevision(ctx context.Context, revision int64) (*TypedSnapshot[T], error) {
	s, err := t.Informer.WaitRevision(ctx, revision)
	return typedSnapshot[T](s), err
}

// A TypedChange is a [Change] with its values decoded. A key whose value does
// not decode is [Invalid] where it would be Added, Updated or Resynced. When it
// gets a value that does, it is Added.
type TypedChange[T any] struct {
	Change
	// Object is the decoded value of KV, and PrevObject that of Prev. Each is
	// the zero T if there is no such value or it does not decode.
	Object, PrevObject T
	// Err is a [DecodeError] if the value of KV does not decode: in an Invalid
	// change, and when an invalid key is Deleted.
	Err error
}

// A TypedUpdate is an [Update] with its values decoded.
type TypedUpdate[T any] struct {
	// Changes lead from the previous update's snapshot to Snapshot. The slice
	// is the subscriber's own.
	Changes []TypedChange[T]
	// Snapshot is the state after the changes.
	Snapshot *TypedSnapshot[T]
	// Diff is as in [Update].
	Diff bool
}

// Updates is [Informer.Updates] with objects and indexes.
func (t *Typed[T]) Updates(ctx context.Context, opts ...SubscribeOption) iter.Seq2[TypedUpdate[T], error] {
	return func(yield func(TypedUpdate[T], error) bool) {
		var before *TypedSnapshot[T] // The first update only adds, and so needs none.
		for u, err := range t.Informer.Updates(ctx, opts...) {
			typed := TypedUpdate[T]{Changes: make([]TypedChange[T], len(u.Changes)), Snapshot: typedSnapshot[T](u.Snapshot), Diff: u.Diff}
			for i, c := range u.Changes {
				typed.Changes[i] = typedChange(c, before, typed.Snapshot)
			}
			before = typed.Snapshot
			if !yield(typed, err) {
				return
			}
		}
	}
}

// Changes is Updates, one change at a time.
func (t *Typed[T]) Changes(ctx context.Context, opts ...SubscribeOption) iter.Seq2[TypedChange[T], error] {
	return oneByOne(ctx, t.Updates(ctx, opts...), func(u TypedUpdate[T]) []TypedChange[T] { return u.Changes })
}

// typedChange finds the objects of c in the snapshots on either side of its
// update, so that no subscriber decodes anything.
func typedChange[T any](c Change, before, after *TypedSnapshot[T]) TypedChange[T] {
	entryOf := func(kv KeyValue, in *TypedSnapshot[T]) *entry[T] {
		if e := in.objects.find(kv.Key); e != nil && e.KV == kv {
			return e
		}
		return after.objects.fleeting[kv]
	}
	if c.Type == Deleted {
		last := entryOf(c.KV, before)
		return TypedChange[T]{Change: c, Object: last.Object, Err: last.err}
	}
	e := entryOf(c.KV, after)
	typed := TypedChange[T]{Change: c, Object: e.Object, Err: e.err}
	if c.Type == Updated {
		if prev := entryOf(c.Prev, before); prev.err == nil {
			typed.PrevObject = prev.Object
		} else {
			typed.Type, typed.Prev = Added, KeyValue{}
		}
	}
	if e.err != nil {
		typed.Type = Invalid
	}
	return typed
}

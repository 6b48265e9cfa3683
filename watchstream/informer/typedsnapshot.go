package informer

import (
	"fmt"
	"iter"
	"maps"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/mirror"
)

// An Item is a key with its decoded value.
type Item[T any] struct {
	// KV is the key as etcd stores it.
	KV KeyValue
	// Object is shared with other readers: do not modify what it points to.
	Object T
}

// A TypedSnapshot is the objects of a prefix and their indexes, all at one
// revision. It is immutable and safe for concurrent use. Only Get and Invalid
// show the keys whose values do not decode.
type TypedSnapshot[T any] struct {
	objects  *objects[T]
	revision int64
}

// typedSnapshot returns nil for nil.
func typedSnapshot[T any](s *Snapshot) *TypedSnapshot[T] {
	if s == nil {
		return nil
	}
	return &TypedSnapshot[T]{objects: s.mirror().Decoded().(*objects[T]), revision: s.Revision()}
}

// Revision returns a revision at which etcd held exactly these keys.
func (s *TypedSnapshot[T]) Revision() int64 { return s.revision }

// Len returns the number of objects.
func (s *TypedSnapshot[T]) Len() int { return s.objects.valid.Len() }

// Get returns a key's object and whether it has one. If the key exists but its
// value does not decode, the error is a [DecodeError] and the item has only KV.
func (s *TypedSnapshot[T]) Get(key string) (Item[T], bool, error) {
	e := s.objects.find(key)
	if e == nil {
		return Item[T]{}, false, nil
	}
	return e.Item, e.err == nil, e.err
}

// All returns every object in key order.
func (s *TypedSnapshot[T]) All() iter.Seq[Item[T]] { return s.Range("", "") }

// Prefix returns the objects whose keys begin with prefix, in key order.
func (s *TypedSnapshot[T]) Prefix(prefix string) iter.Seq[Item[T]] {
	return s.Range(prefix, clientv3.GetPrefixRangeEnd(prefix))
}

// Range returns the objects of the keys that [Snapshot.Range] would return.
func (s *TypedSnapshot[T]) Range(start, end string) iter.Seq[Item[T]] {
	return func(yield func(Item[T]) bool) {
		s.objects.valid.Ascend(entryAt[T](start), func(e *entry[T]) bool {
			return mirror.Below(e.KV.Key, end) && yield(e.Item)
		})
	}
}

// ByIndex returns the objects for which the named index gave value, in key
// order. It fails only if [NewTyped] was given no index of that name.
func (s *TypedSnapshot[T]) ByIndex(name, value string) ([]Item[T], error) {
	if s.objects.indexes[name] == nil {
		return nil, fmt.Errorf("informer: there is no index %q: the indexes are %q", name, slices.Sorted(maps.Keys(s.objects.indexes)))
	}
	var items []Item[T]
	wanted := term{index: name, value: value}
	s.objects.postings.Ascend(&posting[T]{term: wanted}, func(p *posting[T]) bool {
		if p.term != wanted {
			return false
		}
		items = append(items, p.entry.Item)
		return true
	})
	return items, nil
}

// Invalid returns the keys whose values do not decode, in order, each with its [DecodeError].
func (s *TypedSnapshot[T]) Invalid() iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		s.objects.invalid.Scan(func(e *entry[T]) bool { return yield(e.KV.Key, e.err) })
	}
}

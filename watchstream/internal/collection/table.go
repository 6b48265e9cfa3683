package collection

import (
	"iter"
	"maps"
)

const (
	// A table is rebuilt once it has lost all but 1/shrinkAt of its peak. Waiting
	// that long keeps the copy short, which matters because a mutex is held.
	shrinkAt = 32
	// A table no larger than this is not worth shrinking.
	smallTable = 64
)

// Table is a map that shrinks.
type Table[K comparable, V any] struct {
	m    map[K]V
	peak int
}

// Get returns the value for k, or the zero value.
func (t *Table[K, V]) Get(k K) V { return t.m[k] }

// Set stores v under k.
func (t *Table[K, V]) Set(k K, v V) {
	if t.m == nil {
		t.m = make(map[K]V)
	}
	t.m[k] = v
	t.peak = max(t.peak, len(t.m))
}

// Delete removes k.
func (t *Table[K, V]) Delete(k K) {
	delete(t.m, k)
	if t.peak > smallTable && len(t.m) <= t.peak/shrinkAt {
		small := make(map[K]V, len(t.m))
		maps.Copy(small, t.m)
		t.m, t.peak = small, len(small)
	}
}

// Len returns the number of entries.
func (t *Table[K, V]) Len() int { return len(t.m) }

// Room returns how many entries the table holds memory for.
func (t *Table[K, V]) Room() int { return t.peak }

// All yields the values, in no particular order. The table may change during the loop. An entry
// that stays throughout is yielded once. One that is added or deleted meanwhile may be yielded or not.
func (t *Table[K, V]) All() iter.Seq[V] { return maps.Values(t.m) }

// Values returns a copy of the values, in no particular order.
func (t *Table[K, V]) Values() []V {
	values := make([]V, 0, len(t.m))
	for _, v := range t.m {
		values = append(values, v)
	}
	return values
}

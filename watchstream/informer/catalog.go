package informer

import (
	"cmp"
	"iter"
	"strings"

	"github.com/tidwall/btree"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream/internal/mirror"
)

// loggedKeys limits the invalid keys that one list or revision logs.
const loggedKeys = 100

// An entry is an immutable decoded value.
type entry[T any] struct {
	Item[T]
	err error // a *DecodeError, or nil
	// terms are kept so that removing the entry does not depend on the index
	// functions giving the same answer twice.
	terms []term
}

// A term is one value of one index.
type term struct{ index, value string }

// A posting says that the entry of a key is found under a term.
type posting[T any] struct {
	term
	key   string
	entry *entry[T]
}

// objects are the decoded form of a set of keys. Each key is in either valid or
// invalid, and postings holds the terms of exactly the valid entries.
type objects[T any] struct {
	indexes        Indexes[T]
	valid, invalid *btree.BTreeG[*entry[T]]
	postings       *btree.BTreeG[*posting[T]]
	// fleeting holds the values that the latest revision both put and removed,
	// as nested transactions can. No snapshot has them, but subscribers are owed them.
	fleeting map[KeyValue]*entry[T]
}

// InvalidKeys implements [mirror.Decoded].
func (o *objects[T]) InvalidKeys() int { return o.invalid.Len() }

// find returns nil for a key that does not exist.
func (o *objects[T]) find(key string) *entry[T] {
	at := entryAt[T](key)
	e, ok := o.valid.Get(at)
	if !ok {
		e, _ = o.invalid.Get(at)
	}
	return e
}

// entryAt returns an entry to search for a key with.
func entryAt[T any](key string) *entry[T] { return &entry[T]{Item: Item[T]{KV: KeyValue{Key: key}}} }

// A catalog is the objects as they change. One goroutine edits it and snapshots
// get copies, so the trees need no locks.
type catalog[T any] struct {
	objects[T]
	decodeValue func(KeyValue) (T, error)
}

func newCatalog[T any](decode func(KeyValue) (T, error), indexes Indexes[T]) *catalog[T] {
	byKey := func(a, b *entry[T]) bool { return a.KV.Key < b.KV.Key }
	byTerm := func(a, b *posting[T]) bool {
		return cmp.Or(strings.Compare(a.index, b.index), strings.Compare(a.value, b.value), strings.Compare(a.key, b.key)) < 0
	}
	opts := btree.Options{NoLocks: true}
	return &catalog[T]{decodeValue: decode, objects: objects[T]{
		indexes:  indexes,
		valid:    btree.NewBTreeGOptions(byKey, opts),
		invalid:  btree.NewBTreeGOptions(byKey, opts),
		postings: btree.NewBTreeGOptions(byTerm, opts),
	}}
}

// Apply implements [mirror.Decoder].
func (c *catalog[T]) Apply(changes iter.Seq[mirror.Change], log *zap.Logger) mirror.Decoded {
	var (
		failures int
		lastPut  int64
		fleeting = map[KeyValue]*entry[T]{}
	)
	for change := range changes {
		if change.Type != mirror.Added {
			if e := c.remove(change.KV.Key); e.KV.ModRevision == lastPut {
				fleeting[e.KV] = e
			}
		}
		if change.Type == mirror.Deleted {
			continue
		}
		e := c.decode(KeyValue(change.KV))
		c.add(e)
		lastPut = e.KV.ModRevision
		if e.err != nil {
			if failures++; failures <= loggedKeys {
				log.Warn("a value does not decode", zap.String("key", change.KV.Key), zap.Error(e.err))
			}
		}
	}
	if failures > loggedKeys {
		log.Warn("more values do not decode", zap.Int("count", failures-loggedKeys))
	}
	return &objects[T]{indexes: c.indexes, valid: c.valid.Copy(), invalid: c.invalid.Copy(), postings: c.postings.Copy(), fleeting: fleeting}
}

func (c *catalog[T]) add(e *entry[T]) {
	if e.err != nil {
		c.invalid.Set(e)
		return
	}
	c.valid.Set(e)
	for _, t := range e.terms {
		c.postings.Set(&posting[T]{term: t, key: e.KV.Key, entry: e})
	}
}

func (c *catalog[T]) remove(key string) *entry[T] {
	e, ok := c.valid.Delete(entryAt[T](key))
	if !ok {
		e, _ = c.invalid.Delete(entryAt[T](key))
	}
	for _, t := range e.terms {
		c.postings.Delete(&posting[T]{term: t, key: key})
	}
	return e
}

package mirror

import (
	"iter"

	"github.com/tidwall/btree"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// KeyValue has the fields of informer.KeyValue, which describes them.
type KeyValue struct {
	Key, Value                           string
	CreateRevision, ModRevision, Version int64
	Lease                                clientv3.LeaseID
}

func newKeyValue(kv *mvccpb.KeyValue) *KeyValue {
	return &KeyValue{
		Key:            string(kv.Key),
		Value:          string(kv.Value),
		CreateRevision: kv.CreateRevision,
		ModRevision:    kv.ModRevision,
		Version:        kv.Version,
		Lease:          clientv3.LeaseID(kv.Lease),
	}
}

type tree = btree.BTreeG[*KeyValue]

// newTree needs no locks: the owner alone writes, to a tree that nobody else
// has, and hands out copies. Copy counts as a write to its receiver, so it is
// never called on the tree of a Snapshot.
func newTree() *tree {
	return btree.NewBTreeGOptions(
		func(a, b *KeyValue) bool { return a.Key < b.Key },
		btree.Options{NoLocks: true},
	)
}

// A Snapshot is the prefix at one revision. It is immutable and safe for
// concurrent use, and shares with other snapshots whatever has not changed.
type Snapshot struct {
	keys     *tree
	decoded  Decoded
	revision int64
	epoch    *epoch
}

// Revision returns a revision at which etcd held exactly these keys.
func (s *Snapshot) Revision() int64 { return s.revision }

// Decoded returns what the [Decoder] made of the keys, or nil if there is none.
func (s *Snapshot) Decoded() Decoded { return s.decoded }

// Len returns the number of keys.
func (s *Snapshot) Len() int { return s.keys.Len() }

// Get returns a key and whether the snapshot has it.
func (s *Snapshot) Get(key string) (KeyValue, bool) {
	if kv, ok := s.keys.Get(&KeyValue{Key: key}); ok {
		return *kv, true
	}
	return KeyValue{}, false
}

// All returns every key in order.
func (s *Snapshot) All() iter.Seq[KeyValue] { return s.Range("", "") }

// Range returns the keys from start up to but excluding end, in order. An end
// that is empty, or "\x00" as in etcd, means no upper bound.
func (s *Snapshot) Range(start, end string) iter.Seq[KeyValue] {
	return func(yield func(KeyValue) bool) {
		s.keys.Ascend(&KeyValue{Key: start}, func(kv *KeyValue) bool {
			return Below(kv.Key, end) && yield(*kv)
		})
	}
}

// Below reports whether a range with the given end goes on past key.
func Below(key, end string) bool { return key < end || end == "" || end == "\x00" }

// asChanges returns a change of one type for every key.
func (s *Snapshot) asChanges(t ChangeType) iter.Seq[Change] {
	return func(yield func(Change) bool) {
		s.keys.Scan(func(kv *KeyValue) bool { return yield(Change{Type: t, KV: *kv}) })
	}
}

// at returns the same keys, known to hold at another revision.
func (s *Snapshot) at(revision int64) *Snapshot {
	return &Snapshot{keys: s.keys, decoded: s.decoded, revision: revision, epoch: s.epoch}
}

package informer

import (
	"iter"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/mirror"
)

// A KeyValue is one key as etcd stores it. It holds strings so that no reader
// can alter what another sees, and can be compared with ==.
type KeyValue struct {
	// Key is the whole key, with the informer's prefix.
	Key   string
	Value string
	// CreateRevision and ModRevision are those of the key's creation and of its
	// latest put. Version counts the puts since its creation.
	CreateRevision, ModRevision, Version int64
	// Lease is the lease that the key is attached to, or clientv3.NoLease.
	Lease clientv3.LeaseID
}

// A Snapshot is the prefix at one revision. It is immutable and safe for
// concurrent use, and shares with other snapshots whatever has not changed.
type Snapshot mirror.Snapshot

func (s *Snapshot) mirror() *mirror.Snapshot { return (*mirror.Snapshot)(s) }

// Revision returns a revision at which etcd held exactly these keys.
func (s *Snapshot) Revision() int64 { return s.mirror().Revision() }

// Len returns the number of keys.
func (s *Snapshot) Len() int { return s.mirror().Len() }

// Get returns a key and whether the snapshot has it.
func (s *Snapshot) Get(key string) (KeyValue, bool) {
	kv, ok := s.mirror().Get(key)
	return KeyValue(kv), ok
}

// All returns every key in order.
func (s *Snapshot) All() iter.Seq[KeyValue] { return s.Range("", "") }

// Prefix returns the keys that begin with prefix, in order.
func (s *Snapshot) Prefix(prefix string) iter.Seq[KeyValue] {
	return s.Range(prefix, clientv3.GetPrefixRangeEnd(prefix))
}

// Range returns the keys from start up to but excluding end, in order. An end
// that is empty, or "\x00" as in etcd, means no upper bound.
func (s *Snapshot) Range(start, end string) iter.Seq[KeyValue] {
	return func(yield func(KeyValue) bool) {
		for kv := range s.mirror().Range(start, end) {
			if !yield(KeyValue(kv)) {
				return
			}
		}
	}
}

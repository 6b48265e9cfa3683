package informer

import (
	"slices"
	"strconv"

	"github.com/watchstream/etcdwatch/watchstream/internal/mirror"
)

// A ChangeType says what happened to a key.
type ChangeType int

// The types of change. A key that was deleted and created again is Deleted and
// then Added, never Updated.
const (
	Added   = ChangeType(mirror.Added)
	Updated = ChangeType(mirror.Updated)
	Deleted = ChangeType(mirror.Deleted)
	// Resynced repeats a key that has not changed. See [WithResync].
	Resynced = ChangeType(mirror.Resynced)
	// Invalid is a key whose value does not decode. Only a [Typed] informer reports it.
	Invalid = Resynced + 1
)

// String returns the type's name in lower case.
func (t ChangeType) String() string {
	switch t {
	case Added:
		return "added"
	case Updated:
		return "updated"
	case Deleted:
		return "deleted"
	case Resynced:
		return "resynced"
	case Invalid:
		return "invalid"
	}
	return "ChangeType(" + strconv.Itoa(int(t)) + ")"
}

// A Change is what happened to one key.
type Change struct {
	Type ChangeType
	// KV is the key after the change or, if it was Deleted, its last value.
	KV KeyValue
	// Prev is the key before it was Updated, and otherwise the zero value.
	Prev KeyValue
}

// Key returns the key that changed.
func (c Change) Key() string { return c.KV.Key }

// An Update takes a subscriber from one snapshot to the next.
type Update struct {
	// Changes turn the previous update's snapshot, or at first an empty one,
	// into Snapshot. The slice is the subscriber's own.
	Changes []Change
	// Snapshot is the state after the changes.
	Snapshot *Snapshot
	// Diff is set if Changes is the net difference between the two snapshots,
	// in key order: in the first update, after a relist and after a full
	// backlog. It may then be empty. Otherwise Changes is one revision, in
	// etcd's order, or a resync.
	Diff bool
}

// updateOf copies the changes, which the mirror shares between its subscribers.
func updateOf(u mirror.Update) Update {
	changes := slices.Grow([]Change(nil), len(u.Changes))
	for _, c := range u.Changes {
		changes = append(changes, Change{Type: ChangeType(c.Type), KV: KeyValue(c.KV), Prev: KeyValue(c.Prev)})
	}
	return Update{Changes: changes, Snapshot: (*Snapshot)(u.Snapshot), Diff: u.Diff}
}

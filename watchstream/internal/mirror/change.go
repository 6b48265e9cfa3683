package mirror

// A ChangeType says what happened to a key.
type ChangeType int

// The types of change. A key that was deleted and created again is Deleted and
// then Added, never Updated.
const (
	Added ChangeType = iota + 1
	Updated
	Deleted
	Resynced
)

// A Change is what happened to one key.
type Change struct {
	Type ChangeType
	// KV is the key after the change or, if it was Deleted, its last value.
	KV KeyValue
	// Prev is the key before it was Updated, and otherwise the zero value.
	Prev KeyValue
}

// An Update takes a subscriber from one snapshot to the next.
type Update struct {
	// Changes is shared between subscribers, so none may modify it.
	Changes  []Change
	Snapshot *Snapshot
	// Diff is set if Changes is the net difference from the previous snapshot, in key order.
	// Otherwise Changes is one revision, in etcd's order, or a resync.
	Diff bool
}

// diff returns the changes that turn one tree into another. It compares whole
// keys, because after a rollback one revision can stand for two values.
func diff(from, to *tree) []Change {
	var changes []Change
	olds, news := from.Iter(), to.Iter()
	defer olds.Release()
	defer news.Release()
	for hasOld, hasNew := olds.First(), news.First(); hasOld || hasNew; {
		switch {
		case !hasNew || hasOld && olds.Item().Key < news.Item().Key:
			changes = append(changes, Change{Type: Deleted, KV: *olds.Item()})
			hasOld = olds.Next()
		case !hasOld || news.Item().Key < olds.Item().Key:
			changes = append(changes, Change{Type: Added, KV: *news.Item()})
			hasNew = news.Next()
		default:
			switch old, kv := *olds.Item(), *news.Item(); {
			case old.CreateRevision != kv.CreateRevision:
				changes = append(changes, Change{Type: Deleted, KV: old}, Change{Type: Added, KV: kv})
			case old != kv:
				changes = append(changes, Change{Type: Updated, KV: kv, Prev: old})
			}
			hasOld, hasNew = olds.Next(), news.Next()
		}
	}
	return changes
}

// replay applies changes to keys.
func replay(keys *tree, changes []Change) {
	for _, c := range changes {
		if kv := c.KV; c.Type == Deleted {
			keys.Delete(&kv)
		} else {
			keys.Set(&kv)
		}
	}
}

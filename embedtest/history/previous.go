package history

import clientv3 "go.etcd.io/etcd/client/v3"

// A previous is what a delivered event says of its key's state before it.
type previous struct {
	present  bool // it has a PrevKv, which the next three fields describe
	otherKey bool
	rev      int64
	value    uint64 // a hash
	creates  bool   // the event says that its key did not exist
	// compacted is set if etcd may have lost the previous value by the time that it sent the event.
	compacted bool
}

func (h *History) previousOf(ev *clientv3.Event) previous {
	p := previous{creates: ev.IsCreate(), compacted: ev.Kv.ModRevision <= h.compacted.Load()}
	if kv := ev.PrevKv; kv != nil {
		p.present, p.otherKey = true, string(kv.Key) != string(ev.Kv.Key)
		p.rev, p.value = kv.ModRevision, hash(kv.Value)
	}
	return p
}

// checkPrevious checks the PrevKv of an event that may have happened.
func (w *Watch) checkPrevious(c change, got previous) {
	if flaw := w.flawIn(c, got); flaw != "" {
		w.violate(WrongPrevKV, c, flaw)
	}
}

func (w *Watch) flawIn(c change, got previous) string {
	if !w.prevKV {
		if got.present {
			return "has a previous value that the watch did not ask for"
		}
		return ""
	}
	want, known := w.history.truth.before(c.key, c.rev)
	// Where the write before is not on record, only the event tells whether there was one.
	existed := !got.creates
	if known {
		existed = !want.deleted
	}
	switch {
	case !got.present && got.compacted:
		return ""
	case existed && !got.present:
		return "lacks its previous value"
	case !existed && got.present:
		return "has a previous value although its key did not exist"
	case !existed:
		return ""
	case got.otherKey:
		return "has the previous value of another key"
	case known && got.rev != want.rev, !known && !w.mayPrecede(c, got.rev):
		return "has a previous value of the wrong revision"
	case known && got.value != want.value && !want.anyValue:
		return "has another previous value than was written"
	default:
		return ""
	}
}

// mayPrecede reports whether the write before c, which is not on record, can be at rev.
func (w *Watch) mayPrecede(c change, rev int64) bool {
	h := w.history
	if rev >= c.rev {
		return false
	}
	_, written := h.truth.find(c.key, rev)
	return written || !h.covers(c.key) || !h.truth.knows(rev)
}

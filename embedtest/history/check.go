package history

import (
	"iter"
	"slices"
)

// A position is how far a watch has been checked.
type position struct {
	// A watch is anchored by its start revision or its first event, and is owed
	// every change after that. Until then it is owed only what was certainly
	// written after it was opened.
	anchored bool
	cursor   int64 // every change owed up to here was delivered or is in missed
	missed   map[eventID]struct{}

	first, last int64           // the revisions of its first and latest events
	lastKey     string          // the first key that it got at last
	moreKeys    map[string]bool // the others
	midRevision bool            // the response that holds last has more to check

	progress  int64 // the highest revision that it has claimed
	disproved int64 // the highest claim that was reported as false
}

type eventID struct {
	key string
	rev int64
}

// check goes through the deliveries whose truth is known.
func (w *Watch) check() {
	h, n := w.history, 0
	for _, d := range w.unchecked {
		impossible := d.clock < h.ceiling.clock && d.rev > h.ceiling.rev
		if d.rev > h.truth.horizon && !impossible {
			break
		}
		switch {
		case impossible && d.progress:
			w.violate(FalseProgress, d.change, "is beyond the store's revision")
		case impossible:
			w.violate(Phantom, d.change, "is beyond the store's revision")
		case d.progress:
			w.checkProgress(d.change)
		case w.checkContent(d.change):
			w.checkPrevious(d.change, d.previous)
			w.checkOrder(d.change)
		}
		if d.last {
			w.endRevision()
		}
		n++
	}
	w.unchecked = slices.Delete(w.unchecked, 0, n)
}

// checkContent reports whether the event may have happened.
func (w *Watch) checkContent(got change) bool {
	h := w.history
	if !h.truth.knows(got.rev) || !h.covers(got.key) {
		h.tally.unverified++
		return true
	}
	want, written := h.truth.find(got.key, got.rev)
	switch {
	case !written:
		w.violate(Phantom, got, "was never written")
	case got.deleted != want.deleted:
		w.violate(Altered, got, "has another type than the write")
	case got.value != want.value && !want.anyValue:
		w.violate(Altered, got, "has another value than the write")
	}
	return written
}

func (w *Watch) checkOrder(c change) {
	late := w.redeem(c)
	switch {
	case c.rev < w.last && (late || c.rev < w.first):
		w.violate(Reordered, c, "came after a later revision")
	case c.rev < w.last, c.rev == w.last && w.gotAtLast(c.key):
		w.violate(Repeated, c, "came again")
	case c.rev == w.last:
		if !w.midRevision && !late { // a late one was reported by endRevision
			w.violate(Split, c, "came apart from the rest of its revision")
		}
		if w.moreKeys == nil {
			w.moreKeys = map[string]bool{}
		}
		w.moreKeys[c.key] = true
	default:
		w.beginRevision(c)
	}
}

func (w *Watch) gotAtLast(key string) bool { return key == w.lastKey || w.moreKeys[key] }

func (w *Watch) beginRevision(c change) {
	w.endRevision()
	w.loseThrough(c.rev-1, "was skipped")
	if c.rev <= w.progress && c.rev > w.disproved {
		w.disproved = w.progress
		w.violate(FalseProgress, c, "came after progress beyond it")
	}
	if !w.anchored {
		w.anchored, w.cursor = true, c.rev-1
	}
	if w.first == 0 {
		w.first = c.rev
	}
	w.last, w.lastKey, w.moreKeys, w.midRevision = c.rev, c.key, nil, true
}

// endRevision requires all of the latest revision to have come.
func (w *Watch) endRevision() {
	if !w.midRevision {
		return
	}
	w.midRevision = false
	whole := true
	for c := range w.owedThrough(w.last) {
		if w.gotAtLast(c.key) {
			continue
		}
		if whole {
			w.violate(Split, c, "did not come with the rest of its revision")
		}
		whole = false
		w.lose(c, "was skipped")
	}
	w.cursor = max(w.cursor, w.last)
}

func (w *Watch) checkProgress(claim change) {
	if claim.rev < max(w.progress, w.last) {
		w.violate(FalseProgress, claim, "goes back")
		return
	}
	w.progress = claim.rev
	if w.firstOwed() <= claim.rev {
		w.disproved = claim.rev
		w.violate(FalseProgress, claim, "came before an event that it covers")
	}
}

// owedThrough yields the changes from the cursor to rev that the watch must get.
func (w *Watch) owedThrough(rev int64) iter.Seq[change] {
	return func(yield func(change) bool) {
		changes := w.history.truth.log
		if w.end == "" {
			changes = w.history.truth.byKey[w.key]
		}
		for _, c := range after(changes, w.cursor) {
			if c.rev > rev {
				return
			}
			if (w.anchored || c.clock > w.opened) && w.wants(c) && !yield(c) {
				return
			}
		}
	}
}

// firstOwed returns the next revision that the watch must deliver, or never. It
// moves the cursor up to there, so that no change is looked at twice.
func (w *Watch) firstOwed() int64 {
	for c := range w.owedThrough(never) {
		w.cursor = c.rev - 1
		return c.rev
	}
	w.cursor = max(w.cursor, w.history.truth.horizon)
	return never
}

func (w *Watch) loseThrough(rev int64, how string) {
	for c := range w.owedThrough(rev) {
		w.lose(c, how)
	}
	w.cursor = max(w.cursor, rev)
}

func (w *Watch) lose(c change, how string) {
	id := eventID{c.key, c.rev}
	if _, reported := w.missed[id]; reported {
		return
	}
	if w.missed == nil {
		w.missed = map[eventID]struct{}{}
	}
	w.missed[id] = struct{}{}
	w.violate(Lost, c, how)
}

// redeem takes back the loss of c, if it was reported, now that c has come.
func (w *Watch) redeem(c change) bool {
	id := eventID{c.key, c.rev}
	if _, ok := w.missed[id]; !ok {
		return false
	}
	delete(w.missed, id)
	w.history.tally.retractLoss(w.number, id)
	return true
}

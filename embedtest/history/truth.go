package history

import (
	"cmp"
	"hash/maphash"
	"maps"
	"math"
	"slices"
	"sort"
	"strings"
)

const never = math.MaxInt64

var valueSeed = maphash.MakeSeed()

// A change is what one revision did to one key, as written or as delivered.
type change struct {
	key      string
	rev      int64
	value    uint64 // a hash
	deleted  bool
	anyValue bool // a put that kept a value which we do not know

	// clock is, for a written change, a moment at which the store had not yet
	// reached rev; for a delivered one, when it came.
	clock int64
}

func hash(value []byte) uint64 { return maphash.Bytes(valueSeed, value) }

// A write is a request that has not returned.
type write struct {
	floor int64 // its revision will be above this
	clock int64 // when it began
}

// truth is what happened to the keys. It has no I/O and no lock.
type truth struct {
	clock int64 // orders the beginnings of writes, watches and reads

	// start <= horizon <= latest.
	start   int64 // nothing is known up to here: it is too old or forgotten
	horizon int64 // all is known up to here, but for the unreadable revisions
	latest  int64 // the store has reached this

	log        []change            // (start, horizon], by revision and then key
	byKey      map[string][]change // the same, for watches of one key
	unreadable map[int64]bool      // compacted before we could ask
	base       map[string]change   // the forgotten puts that were current at start

	early    map[int64][]change // known revisions above the horizon
	inFlight map[*write]struct{}
	logClock int64 // the latest beginning of a write in the log

	// Above doubtAfter, a revision that nobody acknowledged may be the work of a
	// failed write. Up to it, such a revision is somebody else's.
	doubtAfter int64
}

func newTruth(rev int64) truth {
	return truth{
		start: rev, horizon: rev, latest: rev, doubtAfter: never,
		byKey: map[string][]change{}, unreadable: map[int64]bool{}, base: map[string]change{},
		early: map[int64][]change{}, inFlight: map[*write]struct{}{},
	}
}

func (t *truth) tick() int64 {
	t.clock++
	return t.clock
}

func (t *truth) begin() *write {
	w := &write{floor: t.latest, clock: t.tick()}
	t.inFlight[w] = struct{}{}
	return w
}

// acknowledge ends w, which left the store at rev having made the changes.
func (t *truth) acknowledge(w *write, rev int64, changes []change) {
	delete(t.inFlight, w)
	if len(changes) > 0 {
		for i := range changes {
			changes[i].clock = w.clock
		}
		t.early[rev] = changes
	}
	t.reach(rev)
}

// doubt ends w, which may or may not take effect, now or later.
func (t *truth) doubt(w *write) {
	delete(t.inFlight, w)
	t.doubtAfter = min(t.doubtAfter, w.floor)
	t.advance()
}

func (t *truth) reach(rev int64) {
	t.latest = max(t.latest, rev)
	t.advance()
}

// settled is the revision up to which no write is still to return.
func (t *truth) settled() int64 {
	rev := t.latest
	for w := range t.inFlight {
		rev = min(rev, w.floor)
	}
	return rev
}

// nextDoubt returns the revision that only the store can explain, if that is
// what holds the horizon back.
func (t *truth) nextDoubt() (int64, bool) { return t.horizon + 1, t.horizon < t.settled() }

// resolve answers nextDoubt, unless another caller has.
func (t *truth) resolve(rev int64, changes []change, readable bool) {
	if rev <= t.horizon {
		return
	}
	t.early[rev] = changes
	if !readable {
		t.unreadable[rev] = true
	}
	t.advance()
}

func (t *truth) advance() {
	for settled := t.settled(); t.horizon < settled; t.horizon++ {
		rev := t.horizon + 1
		changes, known := t.early[rev]
		if !known && rev > t.doubtAfter {
			return
		}
		delete(t.early, rev)
		slices.SortFunc(changes, func(a, b change) int { return strings.Compare(a.key, b.key) })
		for _, c := range changes {
			t.logClock = max(t.logClock, c.clock)
			c.rev, c.clock = rev, t.logClock
			t.log = append(t.log, c)
			t.byKey[c.key] = append(t.byKey[c.key], c)
		}
	}
}

// knows reports whether the log is complete for rev, which is within the horizon.
func (t *truth) knows(rev int64) bool { return rev > t.start && !t.unreadable[rev] }

func (t *truth) find(key string, rev int64) (change, bool) {
	changes := t.byKey[key]
	i, ok := slices.BinarySearchFunc(changes, rev, func(c change, rev int64) int { return cmp.Compare(c.rev, rev) })
	if !ok {
		return change{}, false
	}
	return changes[i], true
}

// before returns the last change to key below rev, if that is known.
func (t *truth) before(key string, rev int64) (change, bool) {
	last, ok := t.base[key]
	changes := t.byKey[key]
	if n := len(changes) - len(after(changes, rev-1)); n > 0 {
		last, ok = changes[n-1], true
	}
	if !ok || rev <= t.start {
		return change{}, false
	}
	for unknown := range t.unreadable {
		if last.rev < unknown && unknown < rev {
			return change{}, false
		}
	}
	return last, true
}

func (t *truth) forgetBefore(rev int64) {
	t.start = max(t.start, min(rev-1, t.horizon))
	for _, c := range t.log[:len(t.log)-len(after(t.log, t.start))] {
		if c.deleted {
			delete(t.base, c.key)
		} else {
			t.base[c.key] = c
		}
	}
	// Copies, so that the old arrays and the map's buckets are freed.
	t.log, t.byKey = slices.Clone(after(t.log, t.start)), map[string][]change{}
	for _, c := range t.log {
		t.byKey[c.key] = append(t.byKey[c.key], c)
	}
	for rev := range t.unreadable {
		if rev <= t.start {
			delete(t.unreadable, rev)
			// That revision may have changed any key.
			maps.DeleteFunc(t.base, func(_ string, c change) bool { return c.rev < rev })
		}
	}
}

// after returns the changes above rev.
func after(changes []change, rev int64) []change {
	return changes[sort.Search(len(changes), func(i int) bool { return changes[i].rev > rev }):]
}

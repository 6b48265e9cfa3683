package keyed

import (
	"maps"
	"slices"
	"time"
)

// A lane is the state of a key that has a pending event or a running handler.
type lane[E any] struct {
	key     string
	pending fifo[E]
	// window runs while the pending event is held back to collapse a burst.
	window *time.Timer
	// current is the event being handled, if running.
	current E
	running bool
}

// runnable holds exactly while the lane is in the Dispatcher's ready queue.
func (l *lane[E]) runnable() bool {
	return !l.running && l.window == nil && !l.pending.empty()
}

// smallTable is the size of a map that is not worth rebuilding.
const smallTable = 64

// laneTable finds a key's lane. A Go map never shrinks, so the table is rebuilt
// as it empties: otherwise keys would go on costing memory after falling idle.
type laneTable[E any] struct {
	byKey map[string]*lane[E]
	peak  int // the most lanes that byKey has held
}

func (t *laneTable[E]) ensure(key string) *lane[E] {
	l := t.byKey[key]
	if l == nil {
		l = &lane[E]{key: key}
		t.byKey[key] = l
		t.peak = max(t.peak, len(t.byKey))
	}
	return l
}

func (t *laneTable[E]) remove(l *lane[E]) {
	delete(t.byKey, l.key)
	if n := len(t.byKey); t.peak > smallTable && n < t.peak/8 {
		smaller := make(map[string]*lane[E], n)
		maps.Copy(smaller, t.byKey)
		t.byKey, t.peak = smaller, n
	}
}

func (t *laneTable[E]) sorted() []*lane[E] {
	lanes := make([]*lane[E], 0, len(t.byKey))
	for _, key := range slices.Sorted(maps.Keys(t.byKey)) {
		lanes = append(lanes, t.byKey[key])
	}
	return lanes
}

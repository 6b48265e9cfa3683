package keyed

import (
	"slices"
	"strings"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// A lane is the state of a key that has a pending event or a running handler.
type lane[E any] struct {
	key     string
	pending collection.FIFO[E]
	// window runs while the pending event is held back to collapse a burst.
	window *time.Timer
	// current is the event being handled, if running.
	current E
	running bool
}

// runnable holds exactly while the lane is in the Dispatcher's ready queue.
func (l *lane[E]) runnable() bool {
	return !l.running && l.window == nil && l.pending.Len() > 0
}

// lane returns the key's lane, which it starts if there is none.
func (d *Dispatcher[E]) lane(key string) *lane[E] {
	l := d.lanes.Get(key)
	if l == nil {
		l = &lane[E]{key: key}
		d.lanes.Set(key, l)
	}
	return l
}

func (d *Dispatcher[E]) sortedLanes() []*lane[E] {
	lanes := d.lanes.Values()
	slices.SortFunc(lanes, func(a, b *lane[E]) int { return strings.Compare(a.key, b.key) })
	return lanes
}

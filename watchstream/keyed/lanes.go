package keyed

import (
	"container/list"
	"slices"
	"strings"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// A phase says what is happening to a lane's current event.
type phase uint8

const (
	idle       phase = iota // there is no current event
	running                 // its handler is running
	backingOff              // it failed, and waits for its retry timer
	retryDue                // it failed, and waits for a worker
	abandoned               // it failed during Stop, which returns it
)

// A lane is the state of a key that has events. Its current event is the oldest,
// from its first attempt until its last.
type lane[E any] struct {
	key     string
	current E
	phase   phase
	// err is the outcome of the attempt that is ending, and again whether another
	// should follow. They belong to the worker while the lane is running.
	err   error
	again bool

	pending collection.FIFO[E]
	// queued is set while the lane is in the Dispatcher's ready queue.
	queued bool
	// window runs while the pending event is held back to collapse a burst.
	window *time.Timer
	// backlog is how many of the pending events count towards Retry.MaxBacklog.
	backlog int

	failure *failure   // nil unless the key's last attempt failed under Config.Retry
	delays  *delays[E] // nil unless the key has delayed events
	// blocked is set, under a Window only, while the key's delayed event is due and
	// waits for room. It is the event's place in the Dispatcher's blocked.
	blocked *list.Element
}

func (l *lane[E]) runnable() bool {
	return l.phase == retryDue || l.phase == idle && l.window == nil && l.pending.Len() > 0
}

func (l *lane[E]) dropCurrent() {
	var none E
	l.current, l.phase = none, idle
	if l.failure != nil {
		l.failure.attempts = 0
	}
}

func (d *Dispatcher[E]) newLane(key string) *lane[E] {
	l := &lane[E]{key: key}
	d.lanes.Set(key, l)
	return l
}

func (d *Dispatcher[E]) forgetIfEmpty(l *lane[E]) {
	if l.phase == idle && l.pending.Len() == 0 && l.delays == nil && l.blocked == nil {
		d.lanes.Delete(l.key)
	}
}

func (d *Dispatcher[E]) sortedLanes() []*lane[E] {
	lanes := d.lanes.Values()
	slices.SortFunc(lanes, func(a, b *lane[E]) int { return strings.Compare(a.key, b.key) })
	return lanes
}

package keyed

import (
	"fmt"
	"slices"
	"sort"
	"time"
)

// delays are a key's delayed events. They share a timer, so that events that are
// due at the same moment keep their order.
type delays[E any] struct {
	events []delayedEvent[E] // not empty; the soonest first
	timer  *time.Timer
}

type delayedEvent[E any] struct {
	event E
	due   time.Time
	// outdated is set if a running handler may have put off its own event while a
	// newer one was queued. It must not replace that one, even if that one fails.
	outdated bool
}

// SubmitAfter accepts an event that joins the end of its key's queue once delay has
// passed. Until then it holds up no other event and does not count towards
// MaxPending. SubmitAfter never waits, so a handler may call it. It fails with
// ErrStopped, or if delay is negative.
//
// Under [Config.Window] a key has one delayed event at most: a later Submit or
// SubmitAfter replaces it. It stays delayed while its key has an event queued.
// When due, it replaces a failed event like any other, unless it was submitted
// while the key's handler ran and a newer event was queued. It may then be the
// handler's own, older event, so it waits until the newer one is done with.
// Without a Window, the number of delayed events has no bound.
func (d *Dispatcher[E]) SubmitAfter(key string, event E, delay time.Duration) error {
	if delay < 0 {
		return fmt.Errorf("keyed: the delay is %v: it must not be negative", delay)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if closed(d.stopping) {
		return ErrStopped
	}
	l := d.lanes.Get(key)
	if l == nil {
		l = d.newLane(key)
	}
	if d.cfg.Window > 0 {
		d.replaceDelayed(l)
	}
	due := time.Now().Add(delay)
	if l.delays == nil {
		l.delays = &delays[E]{timer: time.AfterFunc(delay, d.locked(func() { d.offerDue(l) }))}
	}
	events := l.delays.events
	i := sort.Search(len(events), func(i int) bool { return events[i].due.After(due) })
	outdated := l.phase == running && l.pending.Len() > 0
	l.delays.events = slices.Insert(events, i, delayedEvent[E]{event, due, outdated})
	if i == 0 {
		l.delays.timer.Reset(delay)
	}
	d.stats.Delayed++
	d.acceptBlocked() // The event that this one replaced may have been first in line.
	return nil
}

// offerDue offers the lane's delayed events whose time has come. If there is no
// room, they wait in line with the callers of Submit.
func (d *Dispatcher[E]) offerDue(l *lane[E]) {
	for l.delays != nil {
		next := l.delays.events[0]
		if wait := time.Until(next.due); wait > 0 {
			l.delays.timer.Reset(wait)
			return
		}
		// Under a Window a key queues one event at most. This one stays where a later
		// event can replace it, and is offered again at the end of the key's turn.
		if d.cfg.Window > 0 && (l.pending.Len() > 0 || next.outdated && l.phase != idle) {
			return
		}
		l.delays.events[0] = delayedEvent[E]{}
		if l.delays.events = l.delays.events[1:]; len(l.delays.events) == 0 {
			d.takeDelayed(l)
		}
		if place := d.offer(Item[E]{l.key, next.event}, true); d.cfg.Window > 0 {
			l.blocked = place
		}
		d.forgetIfEmpty(l)
	}
}

// replaceDelayed drops the delayed event of a lane under a Window, if it has one.
func (d *Dispatcher[E]) replaceDelayed(l *lane[E]) {
	if l.blocked != nil {
		d.blocked.Remove(l.blocked)
		l.blocked = nil
	} else if d.takeDelayed(l) == nil {
		return
	}
	d.stats.Delayed--
	d.stats.Replaced++
}

func (d *Dispatcher[E]) takeDelayed(l *lane[E]) []delayedEvent[E] {
	taken := l.delays
	if taken == nil {
		return nil
	}
	l.delays = nil
	taken.timer.Stop()
	return taken.events
}

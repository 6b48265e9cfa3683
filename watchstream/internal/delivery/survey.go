package delivery

import (
	"iter"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
)

// Status describes a watch to people.
type Status struct {
	engine.Status
	Unread
}

// Watches yields the status of every watch whose channel is open. It holds the mutex for one
// Slice of watches at a time, and not while the loop's body runs.
func (h *Hub) Watches() iter.Seq[Status] {
	return func(yield func(Status) bool) {
		var (
			slice []Status
			now   time.Duration
		)
		yieldSlice := func() bool {
			h.Unlock()
			defer h.Lock()
			for _, st := range slice {
				if !yield(st) {
					return false
				}
			}
			slice = slice[:0]
			return true
		}
		clock := func() time.Duration { // read once for each slice
			if len(slice) == 0 {
				now = h.register.now()
			}
			return now
		}
		h.Lock()
		defer h.Unlock()
		for st := range h.statuses(clock) {
			if slice = append(slice, st); len(slice) == Slice && !yieldSlice() {
				return
			}
		}
		yieldSlice()
	}
}

// statuses must be looped over with the mutex, which the loop's body may let go of.
func (h *Hub) statuses(now func() time.Duration) iter.Seq[Status] {
	return func(yield func(Status) bool) {
		for sc := range h.scopes.All() {
			for wt := range h.walks.All(&sc.watches) {
				if !yield(Status{wt.status(), wt.mailbox.unread(now())}) {
					return
				}
			}
		}
		for o := range h.outlets.All() {
			for st := range o.statuses(now) {
				if !yield(st) {
					return
				}
			}
		}
	}
}

// OldestUnread returns how long the oldest response that no consumer has taken has waited, or 0.
func (h *Hub) OldestUnread() time.Duration { return h.register.oldest() }

// status must be called with the mutex.
func (wt *watch) status() engine.Status {
	st := wt.subscriber.Status()
	if wt.endedSpec != nil {
		st.Spec = *wt.endedSpec
	}
	return st
}

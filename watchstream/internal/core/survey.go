package core

import (
	"iter"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
)

// Backlogs measures what all consumers have yet to read.
func (w *Watcher) Backlogs() delivery.Totals { return w.hub.Totals() }

// Hub returns what knows of the Watcher's remote clients, and of the watches that have ended.
func (w *Watcher) Hub() *delivery.Hub { return w.hub }

// Watches yields the status of every watch whose channel is open, and of every tap. It holds the mutex
// for one slice of them at a time, and not while the loop's body runs.
func (w *Watcher) Watches() iter.Seq[delivery.Status] {
	return func(yield func(delivery.Status) bool) {
		var gathered []delivery.Status
		yieldGathered := func() bool {
			w.mu.Unlock()
			defer w.mu.Lock()
			for _, st := range gathered {
				if !yield(st) {
					return false
				}
			}
			gathered = gathered[:0]
			return true
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		for st := range w.statuses {
			gathered = append(gathered, st)
			if len(gathered) == slice && !yieldGathered() {
				return
			}
		}
		yieldGathered()
	}
}

// statuses must be looped over with the mutex, which the loop's body may release.
func (w *Watcher) statuses(yield func(delivery.Status) bool) {
	for sc := range w.scopes.All() {
		for wt := range w.walks.All(&sc.watches) {
			if !yield(wt.status()) {
				return
			}
		}
	}
	w.hub.Taps()(yield)
}

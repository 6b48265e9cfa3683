package delivery

import (
	"iter"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
)

const (
	// overdueAfter is how long a response may go unread before that is logged.
	overdueAfter = 30 * time.Second
	// overduePeriod is the time between two searches for such responses. Each logs one line at most.
	overduePeriod = 5 * time.Second
)

// Unread is what a watch's consumer has yet to take, in its channel and behind it.
type Unread struct {
	Events int
	// Bytes counts in full what is shared with other watches.
	Bytes int64
	// Age is how long the oldest response has waited. It is above zero if there is any.
	Age time.Duration
}

// Status describes a watch to people.
type Status struct {
	engine.Status
	Unread
	// Client is the name of a tap's client, or "".
	Client string
}

// Totals describes all backlogs together.
type Totals struct {
	Bytes, PeakBytes int64
	// Age is that of the oldest unread response, or 0 if there is none.
	Age time.Duration
}

// Totals measures every backlog. It takes the mutex, for a slice of them at a time.
func (h *Hub) Totals() Totals {
	h.mu.Lock()
	defer h.unlock()
	var age time.Duration
	for _, u := range h.backlogs() {
		age = max(age, u.Age)
	}
	return Totals{Bytes: h.budget.used, PeakBytes: h.budget.peak, Age: age}
}

// backlogs yields the accounts that have anything unread. It releases the mutex after each slice.
func (h *Hub) backlogs() iter.Seq2[*account, Unread] {
	return func(yield func(*account, Unread) bool) {
		now, steps := h.now(), 0
		for a := range h.budget.accounts.All() {
			u := a.consumer.measure(now)
			if a.Linked() && !yield(a, u) {
				return
			}
			h.pace(&steps)
		}
	}
}

// scheduleOverdueSearch sets a timer while there is a backlog, so that no goroutine waits in between.
func (h *Hub) scheduleOverdueSearch() {
	if h.overdue != nil || h.closed || h.budget.accounts.Empty() {
		return
	}
	h.goroutines.Add(1)
	h.overdue = time.AfterFunc(overduePeriod, func() {
		defer h.goroutines.Done()
		h.mu.Lock()
		defer h.unlock()
		h.reportOverdue()
		h.overdue = nil
		h.scheduleOverdueSearch()
	})
}

func (h *Hub) cancelOverdueSearch() {
	if h.overdue == nil {
		return
	}
	stopped := h.overdue.Stop()
	if stopped {
		h.goroutines.Done()
	}
}

// reportOverdue logs the oldest of the backlogs that have become overdue since the last search, with the
// number of the others.
func (h *Hub) reportOverdue() {
	var (
		oldest  Unread
		key     string
		overdue int
	)
	for a, u := range h.backlogs() {
		switch {
		// Only a consumer that has caught up starts afresh, or one that hovers
		// around the limit would be reported again and again.
		case u.Age < overduePeriod:
			a.reported = false
		case u.Age >= overdueAfter && !a.reported:
			a.reported = true
			overdue++
			if u.Age > oldest.Age {
				oldest, key = u, a.consumer.key()
			}
		}
	}
	if overdue > 0 {
		h.reporter.Unread(key, oldest.Age, oldest.Events, overdue-1)
	}
}

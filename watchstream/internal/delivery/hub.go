// Package delivery carries responses from the engine to their consumers, and keeps the unread ones
// within a budget.
//
// Each consumer has one queue, of references to the batches that the engine made. A [Channel] takes
// them from there and sends its watch a copy of each. An [Outlet] lends them to the proxy, which
// encodes them for a client. A consumer that is over budget refuses further batches, which pauses its
// watches in the engine, and resumes them when there is room.
//
// The Watcher's mutex guards all state here. A function needs it to be held, unless it says that it
// takes it. Nothing is copied, and no consumer is waited for, while it is held.
package delivery

import (
	"runtime"
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
)

// slice is how many watches a long job deals with before it releases the mutex.
const slice = 256

// Config is what a [Hub] works with.
type Config struct {
	// Mutex is the Watcher's. Whoever has called an engine must call [Hub.Flush] before unlocking it.
	Mutex    sync.Locker
	Reporter *report.Reporter
	// Budget is the limit for all backlogs together, or 0 for none.
	Budget int64
}

// Hub is what the channels and outlets of one Watcher share.
type Hub struct {
	mu         sync.Locker
	reporter   *report.Reporter
	goroutines sync.WaitGroup
	// consumers is taken before mu by the goroutines that serve one consumer each. However many of
	// them wake at once, a receiver then waits for mu behind only one.
	consumers sync.Mutex
	// spare has backlogs that are not in use. A busy watch often has one for only a moment.
	spare sync.Pool

	budget   budget
	copiers  copiers
	paused   pausedBacklogs
	overdue  *time.Timer // nil unless a search for overdue backlogs is scheduled or running
	epoch    time.Time
	failures failures
	outlets  collection.Table[outlet, outlet]   // those that have taps
	clients  collection.Table[*Client, *Client] // those whose outlet is open
	endings  endings
	closed   bool
}

// NewHub returns a hub without consumers.
func NewHub(config Config) *Hub {
	return &Hub{
		mu:       config.Mutex,
		reporter: config.Reporter,
		budget:   budget{limit: config.Budget},
		copiers:  copiers{limit: runtime.GOMAXPROCS(0)},
		epoch:    time.Now(),
	}
}

// now returns the time since the hub was made. It is never zero.
func (h *Hub) now() time.Duration { return time.Since(h.epoch) + 1 }

// stamp notes when b began to wait for a consumer, unless that is known.
func (h *Hub) stamp(b *batch.Batch) {
	if b.QueuedAt == 0 {
		b.QueuedAt = h.now()
	}
}

// lock takes the mutex for a goroutine that serves one consumer.
func (h *Hub) lock() {
	h.consumers.Lock()
	defer h.consumers.Unlock()
	h.mu.Lock()
}

func (h *Hub) unlock() {
	h.Flush()
	h.mu.Unlock()
}

// pace is called for each step of a long job. After every slice of them, it releases the mutex for a
// moment.
func (h *Hub) pace(steps *int) {
	*steps++
	if *steps%slice == 0 {
		h.unlock()
		h.mu.Lock()
	}
}

// Close ends the watches of every outlet, and waits for the hub's goroutines. Every channel must have
// been closed. It takes the mutex.
func (h *Hub) Close() {
	defer h.goroutines.Wait()
	h.mu.Lock()
	defer h.unlock()
	h.closed = true
	h.cancelOverdueSearch()
	for _, o := range h.outlets.Values() {
		o.shut(&engine.Ending{Err: ErrClosed})
	}
}

// Package delivery carries responses from the engine to the callers of Watch. It ties watches to their
// contexts, gives each its own copy of a response, and keeps unread responses within a budget.
//
// A response takes this path: the engine calls a watch, which queues an errand on a lane. Running the
// errand puts the response in the watch's mailbox: straight into its channel if there is room, or else
// into its backlog, from which a goroutine called the pump sends it on.
package delivery

import (
	"context"
	"math"
	"runtime"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
)

// Config is what a [Hub] works with.
type Config struct {
	Reporter *report.Reporter
	// Budget is the limit for all backlogs together, or 0 for none.
	Budget int64
}

// Engines returns the engine for a caller's context and group. It is called under the mutex.
type Engines func(ctx context.Context, group string) *engine.Engine

// Hub holds the watches of one Watcher, and is the mutex of its engines.
type Hub struct {
	post
	reporter *report.Reporter
	reaper   reaper

	// mu guards what follows, all engines, and all watches but for their mailboxes.
	// Nothing blocks under it.
	mu      sync.Mutex
	lighter sync.Cond // signals that lanes.weight has fallen
	lanes   lanes
	closed  bool
	scopes  collection.Table[<-chan struct{}, *scope]
	walks   collection.Walks[watch, *watch]  // over the watches of scopes
	outlets collection.Table[outlet, outlet] // those that have taps
	failure failure
}

// NewHub returns a hub without watches.
func NewHub(config Config) *Hub {
	h := &Hub{reporter: config.Reporter}
	h.budget.limit = config.Budget
	h.register.epoch = time.Now()
	h.lighter.L, h.lanes.bulk = &h.mu, make([]lane, runtime.GOMAXPROCS(0))
	return h
}

// Watch returns once the server has the watch, the watch has failed or ctx has ended.
func (h *Hub) Watch(ctx context.Context, engines Engines, group string, req clientcompat.Watch) clientv3.WatchChan {
	c := &call{createdNotify: req.CreatedNotify}
	c.opened.Add(1)
	wt := &watch{call: c}
	ch := wt.mailbox.open()
	if sc, isNew := h.subscribe(ctx, engines, group, wt, req); isNew {
		sc.arm(ctx)
	}
	c.opened.Wait()
	return ch
}

func (h *Hub) subscribe(ctx context.Context, engines Engines, group string, wt *watch, req clientcompat.Watch) (sc *scope, isNew bool) {
	done, private := ctx.Done(), privateOf(ctx, group)
	h.Lock()
	defer h.Unlock()
	if h.closed {
		wt.close()
		return nil, false
	}
	isNew = h.enter(done, wt)
	wt.engine = engines(ctx, group)
	if private != nil {
		wt.audience = &private.audience
		private.watch.Store(wt)
	}
	wt.engine.Subscribe(&wt.subscriber, wt, req.Spec, req.Revision)
	return wt.scope, isNew
}

// Backlog returns the bytes that wait for their consumers, now and at their peak.
func (h *Hub) Backlog() (now, peak int64) {
	h.budget.recount(math.MaxInt)
	return h.budget.used.Load(), h.budget.peak.Load()
}

// Closed reports whether Close has been called.
func (h *Hub) Closed() bool {
	h.Lock()
	defer h.Unlock()
	return h.closed
}

// Close closes the channel of every watch, and waits for the hub's goroutines.
func (h *Hub) Close() {
	scopes, outlets := h.refuseWatches()
	h.cancelScopes(scopes)
	for _, o := range outlets {
		o.shut(&engine.Ending{Err: ErrClosed})
	}
	h.goroutines.Wait()
	h.register.close()
	h.budget.recount(math.MaxInt)
}

// refuseWatches marks the hub closed and returns what it has.
func (h *Hub) refuseWatches() ([]*scope, []outlet) {
	h.Lock()
	defer h.Unlock()
	h.closed = true
	return h.scopes.Values(), h.outlets.Values()
}

// Package delivery takes what the engine has for a watch to its caller: it ties watches
// to their contexts, copies responses, and keeps those that wait within a budget.
package delivery

import (
	"context"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
)

// Config is what a [Hub] works with.
type Config struct {
	// Engine returns the engine for a caller's context. It is called under the mutex.
	Engine   func(ctx context.Context, group string) *engine.Engine
	Reporter *report.Reporter
	// Budget is the limit for all backlogs together, or 0 for none.
	Budget int64
	// CloneBytes is set if keys and values are to be a watch's own and may not be.
	CloneBytes bool
}

// Hub holds the watches of one Watcher.
type Hub struct {
	Config
	budget     *Budget
	reaper     reaper
	goroutines sync.WaitGroup

	// mu guards what follows, all engines, and the owner's side of all mailboxes.
	// Nothing blocks under it.
	mu      *sync.Mutex
	closed  bool
	scopes  collection.Table[<-chan struct{}, *scope]
	failure failure
	// payload is that of the last batch that was queued, for its twins to share.
	batch   uint64
	payload *Payload
}

// NewHub returns a hub for engines that are guarded by mu.
func NewHub(mu *sync.Mutex, config Config) *Hub {
	return &Hub{Config: config, mu: mu, budget: NewBudget(config.Budget)}
}

// Watch returns once the server has the watch, the watch has failed or ctx has ended.
func (h *Hub) Watch(ctx context.Context, group string, req clientcompat.Watch) clientv3.WatchChan {
	wt := &watch{hub: h, createdNotify: req.CreatedNotify}
	ch := wt.mailbox.Open()
	wt.opening.Add(1)
	if sc, isNew := h.subscribe(ctx, group, wt, req); isNew {
		sc.arm(ctx)
	}
	wt.opening.Wait()
	return ch
}

func (h *Hub) subscribe(ctx context.Context, group string, wt *watch, req clientcompat.Watch) (sc *scope, isNew bool) {
	done := ctx.Done()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		wt.close()
		return nil, false
	}
	isNew = h.enter(done, wt)
	wt.engine = h.Engine(ctx, group)
	wt.engine.Subscribe(&wt.subscriber, wt, req.Spec, req.Revision)
	return wt.scope, isNew
}

// Backlog returns the bytes that wait for their consumers, now and at their peak.
func (h *Hub) Backlog() (now, peak int64) { return h.budget.Used(), h.budget.Peak() }

// Closed reports whether Close has been called.
func (h *Hub) Closed() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.closed
}

// Close closes the channel of every watch, and waits for the hub's goroutines.
func (h *Hub) Close() {
	h.cancelScopes(h.refuseWatches())
	h.goroutines.Wait()
}

// refuseWatches marks the hub closed and returns the scopes that it has.
func (h *Hub) refuseWatches() []*scope {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed = true
	return h.scopes.Values()
}

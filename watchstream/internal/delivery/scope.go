package delivery

import (
	"context"
	"runtime"
	"sync"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// Slice is how many watches a long job deals with before it lets go of the mutex.
const Slice = 256

// scope is the watches whose contexts end together, because they have the same Done
// channel. One context.AfterFunc serves them all.
//
// A watch stays in its scope until its channel is closed, or about to be.
type scope struct {
	hub     *Hub
	done    <-chan struct{} // nil for contexts that never end
	watches collection.List[watch, *watch]
	disarm  func() bool // nil until armed
}

// enter puts wt in the scope for done, and reports whether that is new and must be armed.
func (h *Hub) enter(done <-chan struct{}, wt *watch) (isNew bool) {
	sc := h.scopes.Get(done)
	if sc == nil {
		sc = &scope{hub: h, done: done}
		h.scopes.Set(done, sc)
		isNew = done != nil
	}
	sc.watches.Push(wt)
	wt.scope = sc
	return isNew
}

// leave takes wt out of its scope. If it was the last, leave returns the function that stops the
// scope's context.AfterFunc. That takes the context's lock, so call it without the mutex.
func (h *Hub) leave(wt *watch) (disarm func() bool) {
	sc := wt.scope
	h.walks.Remove(&sc.watches, wt)
	if !sc.watches.Empty() {
		return nil
	}
	h.scopes.Delete(sc.done)
	return sc.disarm
}

// arm ties the scope to ctx. It is called without the mutex, as it runs the context's code.
func (sc *scope) arm(ctx context.Context) {
	disarm := context.AfterFunc(ctx, sc.expire)
	if !sc.armed(disarm) {
		disarm()
	}
}

// armed stores disarm, and reports whether the scope still has watches. If not, the caller must call
// disarm.
func (sc *scope) armed(disarm func() bool) bool {
	sc.hub.Lock()
	defer sc.hub.Unlock()
	sc.disarm = disarm
	return !sc.watches.Empty()
}

func (sc *scope) expired() bool {
	select {
	case <-sc.done:
		return true
	default:
		return false
	}
}

// reaper collects expired scopes. When 100,000 contexts end at once, as many goroutines run expire. If
// each took the Watcher's mutex, a receiver would queue behind them all. Instead they leave their
// scopes here, and the first of them cancels all.
type reaper struct {
	mu      sync.Mutex
	expired []*scope
	busy    bool
}

func (sc *scope) expire() {
	r := &sc.hub.reaper
	if !r.add(sc) {
		return
	}
	for scopes := r.take(); len(scopes) > 0; scopes = r.take() {
		sc.hub.cancelScopes(scopes)
	}
}

// add reports whether the caller has become the one to do the work.
func (r *reaper) add(sc *scope) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.expired = append(r.expired, sc)
	first := !r.busy
	r.busy = true
	return first
}

func (r *reaper) take() []*scope {
	r.mu.Lock()
	defer r.mu.Unlock()
	scopes := r.expired
	r.expired, r.busy = nil, len(scopes) > 0
	return scopes
}

// cancelScopes cancels every watch in scopes, and lets others in between slices.
func (h *Hub) cancelScopes(scopes []*scope) {
	var disarms []func() bool
	for {
		scopes, disarms = h.cancelSlice(scopes, disarms[:0])
		for _, disarm := range disarms {
			disarm()
		}
		h.budget.recount(2 * Slice) // which frees the backlogs of cancelled watches that were listed as unread
		if len(scopes) == 0 {
			return
		}
		runtime.Gosched()
	}
}

func (h *Hub) cancelSlice(scopes []*scope, disarms []func() bool) ([]*scope, []func() bool) {
	h.Lock()
	defer h.Unlock()
	for n := 0; n < Slice && len(scopes) > 0; {
		wt := scopes[0].watches.Front()
		if wt == nil {
			scopes = scopes[1:]
			continue
		}
		n++
		wt.engine.Cancel(&wt.subscriber)
		wt.close()
		if disarm := h.leave(wt); disarm != nil {
			disarms = append(disarms, disarm)
		}
	}
	return scopes, disarms
}

package core

import (
	"context"
	"runtime"
	"sync"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// scope is the watches whose contexts end together, because they have the same Done
// channel. One context.AfterFunc serves them all.
//
// A watch stays in its scope until its channel is closed, or about to be.
type scope struct {
	watcher *Watcher
	done    <-chan struct{} // nil for contexts that never end
	watches collection.List[watch, *watch]
	disarm  func() bool // nil until armed
}

// enter puts wt in the scope for done, and reports whether that is new and must be armed.
func (w *Watcher) enter(done <-chan struct{}, wt *watch) (isNew bool) {
	sc := w.scopes.Get(done)
	if sc == nil {
		sc = &scope{watcher: w, done: done}
		w.scopes.Set(done, sc)
		isNew = done != nil
	}
	sc.watches.Push(wt)
	wt.scope = sc
	return isNew
}

// leave takes wt out of its scope. If it was the last, leave returns the function that stops the
// scope's context.AfterFunc. That takes the context's lock, so call it without the mutex.
func (w *Watcher) leave(wt *watch) (disarm func() bool) {
	sc := wt.scope
	w.walks.Remove(&sc.watches, wt)
	if !sc.watches.Empty() {
		return nil
	}
	w.scopes.Delete(sc.done)
	return sc.disarm
}

// arm ties the scope to ctx. It is called without the mutex, as it runs the context's code.
func (sc *scope) arm(ctx context.Context) {
	disarm := context.AfterFunc(ctx, sc.expire)
	needed := sc.armed(disarm)
	if !needed {
		disarm()
	}
}

// armed stores disarm, and reports whether the scope still has watches. If not, the caller must call
// disarm.
func (sc *scope) armed(disarm func() bool) bool {
	sc.watcher.mu.Lock()
	defer sc.watcher.mu.Unlock()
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

// expiries collects expired scopes. When 100,000 contexts end at once, as many goroutines run expire. If
// each took the Watcher's mutex, a receiver would queue behind them all. Instead they leave their
// scopes here, and the first of them cancels all.
type expiries struct {
	mu      sync.Mutex
	expired []*scope
	busy    bool
}

func (sc *scope) expire() {
	e := &sc.watcher.expiries
	first := e.add(sc)
	if !first {
		return
	}
	for scopes := e.take(); len(scopes) > 0; scopes = e.take() {
		sc.watcher.cancelScopes(scopes)
	}
}

// add reports whether the caller has become the one to do the work.
func (e *expiries) add(sc *scope) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.expired = append(e.expired, sc)
	first := !e.busy
	e.busy = true
	return first
}

func (e *expiries) take() []*scope {
	e.mu.Lock()
	defer e.mu.Unlock()
	scopes := e.expired
	e.expired, e.busy = nil, len(scopes) > 0
	return scopes
}

// cancelScopes cancels every watch in scopes, and lets others in between slices.
func (w *Watcher) cancelScopes(scopes []*scope) {
	var disarms []func() bool
	for {
		scopes, disarms = w.cancelSlice(scopes, disarms[:0])
		for _, disarm := range disarms {
			disarm()
		}
		if len(scopes) == 0 {
			return
		}
		runtime.Gosched()
	}
}

func (w *Watcher) cancelSlice(scopes []*scope, disarms []func() bool) ([]*scope, []func() bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for n := 0; n < slice && len(scopes) > 0; {
		wt := scopes[0].watches.Front()
		if wt == nil {
			scopes = scopes[1:]
			continue
		}
		n++
		wt.engine.Cancel(&wt.subscriber)
		wt.close()
		disarm := w.leave(wt)
		if disarm != nil {
			disarms = append(disarms, disarm)
		}
	}
	return scopes, disarms
}

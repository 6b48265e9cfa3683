package report

import (
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// capacity is how many values wait for a blocked handler before the oldest is dropped.
const capacity = 4096

// relay hands values to code that may block, from code that must not. It calls a handler
// with each, one at a time and in order, and has a goroutine only while it has values.
type relay[T any] struct {
	handle func(T)

	mu      sync.Mutex
	queue   collection.FIFO[T]
	running chan struct{} // nil without a goroutine, and closed by it as it leaves
	closed  bool
}

// newRelay returns a relay to handle.
func newRelay[T any](handle func(T)) *relay[T] { return &relay[T]{handle: handle} }

// Post never blocks.
func (r *relay[T]) Post(v T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return
	}
	if r.queue.Len() == capacity {
		r.queue.Pop()
	}
	r.queue.Push(v)
	if r.running == nil {
		r.running = make(chan struct{})
		go r.run()
	}
}

func (r *relay[T]) run() {
	for v, ok := r.next(); ok; v, ok = r.next() {
		r.handle(v)
	}
}

func (r *relay[T]) next() (v T, ok bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.queue.Len() > 0 {
		return r.queue.Pop(), true
	}
	close(r.running)
	r.running = nil
	return v, false
}

// Close gives the handler up to grace to finish, and then drops what is left. The
// wait is bounded because the handler may be stuck, or may itself be the caller.
func (r *relay[T]) Close(grace time.Duration) {
	running := r.refuseMore()
	if running == nil {
		return
	}
	select {
	case <-running:
	case <-time.After(grace):
		r.mu.Lock()
		defer r.mu.Unlock()
		r.queue = collection.FIFO[T]{}
	}
}

func (r *relay[T]) refuseMore() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	return r.running
}

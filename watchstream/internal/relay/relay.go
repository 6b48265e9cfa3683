// Package relay hands values to code that may block, such as a logger or a user's
// callback, from code that must not.
package relay

import (
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// Capacity is how many values wait for a blocked handler before the oldest is dropped.
const Capacity = 4096

// Relay calls a handler with each value, one at a time and in order. It has a
// goroutine only while it has values.
type Relay[T any] struct {
	handle func(T)

	mu      sync.Mutex
	queue   collection.FIFO[T]
	running chan struct{} // nil without a goroutine, and closed by it as it leaves
	closed  bool
}

// New returns a relay to handle.
func New[T any](handle func(T)) *Relay[T] { return &Relay[T]{handle: handle} }

// Post never blocks.
func (r *Relay[T]) Post(v T) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return
	}
	if r.queue.Len() == Capacity {
		r.queue.Pop()
	}
	r.queue.Push(v)
	if r.running == nil {
		r.running = make(chan struct{})
		go r.run()
	}
}

func (r *Relay[T]) run() {
	for v, ok := r.next(); ok; v, ok = r.next() {
		r.handle(v)
	}
}

func (r *Relay[T]) next() (v T, ok bool) {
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
func (r *Relay[T]) Close(grace time.Duration) {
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

func (r *Relay[T]) refuseMore() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	return r.running
}

package mirror

import (
	"sync"
	"sync/atomic"
)

// store is where the owner publishes to readers and subscribers.
type store struct {
	view   atomic.Pointer[view] // read without mu, written under it
	synced chan struct{}

	// mu is held only to swap pointers and move updates: never while a tree is
	// walked or a caller's code runs.
	mu sync.Mutex
	// applied is the owner's latest snapshot, which subscribers follow. The
	// view can be ahead of it: see advance.
	applied     *Snapshot
	subscribers map[*subscriber]struct{}
	backlog     int
}

// A view is what readers see.
type view struct {
	snapshot *Snapshot // nil before the first list
	replaced chan struct{}
}

func newStore(backlog int) *store {
	s := &store{synced: make(chan struct{}), subscribers: make(map[*subscriber]struct{}), backlog: backlog}
	s.view.Store(&view{replaced: make(chan struct{})})
	return s
}

func (s *store) current() *Snapshot { return s.view.Load().snapshot }

// publish makes the owner's update visible to readers and to subscribers in one
// step, so that a new subscriber neither misses it nor gets it twice.
func (s *store) publish(u Update) {
	size := u.size()
	s.mu.Lock()
	defer s.mu.Unlock()
	first := s.applied == nil
	s.applied = u.Snapshot
	if cur := s.current(); first || cur.epoch != u.Snapshot.epoch || cur.revision < u.Snapshot.revision {
		s.show(u.Snapshot)
	}
	if first {
		close(s.synced)
	}
	if len(u.Changes) > 0 || u.Diff {
		for sub := range s.subscribers {
			sub.enqueue(u, size, s.backlog)
		}
	}
}

// advance shows readers the same keys at a later revision, at which etcd has
// confirmed them. It leaves applied alone: a key may have been created and deleted
// in between, and subscribers must still get both events. publish keeps those
// older revisions from readers.
func (s *store) advance(to *Snapshot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if cur := s.current(); cur.epoch == to.epoch && cur.revision < to.revision {
		s.show(to)
	}
}

func (s *store) show(snapshot *Snapshot) {
	close(s.view.Swap(&view{snapshot: snapshot, replaced: make(chan struct{})}).replaced)
}

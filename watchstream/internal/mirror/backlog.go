package mirror

// Estimates of the memory that a waiting update keeps alive beyond its text.
const (
	updateOverhead = 2048 // its snapshot's own path through the tree
	changeOverhead = 256  // the Change and the tree's KeyValue
)

func (u Update) size() int {
	size := updateOverhead
	for i := range u.Changes {
		c := &u.Changes[i]
		size += changeOverhead + len(c.KV.Key) + len(c.KV.Value) + len(c.Prev.Value)
	}
	return size
}

// A subscriber is one range over Updates.
type subscriber struct {
	wake bell
	// seen is the snapshot of the last update delivered. Only the subscriber's
	// goroutine uses it.
	seen *Snapshot

	// The store's mutex guards the rest.

	backlog []queued
	bytes   int
	// behind means that the next update is a difference from seen. Until it is
	// taken, the backlog stays empty.
	behind bool
	// resync is set while a resync is due. It waits until the beforeResync updates
	// that were queued ahead of it, or a difference in their place, have been
	// delivered. So it never repeats a key whose deletion was already queued.
	resync       bool
	beforeResync int
}

type queued struct {
	Update
	size int
}

// enqueue lets the backlog pass its limit by one update, so that a large
// transaction alone does not make a prompt subscriber skip anything.
func (s *subscriber) enqueue(u Update, size, limit int) {
	switch {
	case s.behind:
	case s.bytes >= limit:
		s.backlog, s.bytes, s.behind = nil, 0, true
	default:
		s.backlog = append(s.backlog, queued{u, size})
		s.bytes += size
	}
	s.wake.ring()
}

func (s *subscriber) dequeue() Update {
	q := s.backlog[0]
	s.backlog[0] = queued{}
	if s.backlog = s.backlog[1:]; len(s.backlog) == 0 {
		s.backlog = nil
	}
	s.bytes -= q.size
	s.beforeResync = max(s.beforeResync-1, 0)
	return q.Update
}

// A step is what a subscriber has to do next.
type step int

const (
	nothing      step = iota
	queuedUpdate      // deliver the update
	catchUp           // deliver the difference up to the update's snapshot
	resyncDue         // repeat what it has seen
)

func (s *store) take(sub *subscriber) (Update, step) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case sub.resync && sub.beforeResync == 0:
		sub.resync = false
		return Update{}, resyncDue
	case sub.behind:
		sub.behind, sub.beforeResync = false, 0
		return Update{Snapshot: s.applied, Diff: true}, catchUp
	case len(sub.backlog) > 0:
		return sub.dequeue(), queuedUpdate
	}
	return Update{}, nothing
}

func (s *store) requestResync(sub *subscriber) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sub.resync, sub.beforeResync = true, len(sub.backlog)
	if sub.behind {
		sub.beforeResync = 1
	}
	sub.wake.ring()
}

func (s *store) attach(sub *subscriber) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.subscribers[sub] = struct{}{}
}

func (s *store) detach(sub *subscriber) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.subscribers, sub)
}

// Backlogs returns the bytes that wait for all subscribers, and how many
// subscribers are due a resync.
func (m *Mirror) Backlogs() (bytes, resyncsDue int) {
	s := m.store
	s.mu.Lock()
	defer s.mu.Unlock()
	for sub := range s.subscribers {
		for _, q := range sub.backlog {
			bytes += q.Update.size()
		}
		if sub.resync {
			resyncsDue++
		}
	}
	return bytes, resyncsDue
}

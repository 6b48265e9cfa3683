package engine

import (
	"cmp"
	"errors"
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Fail ends the stream's watches with err. Neither [Stream.Take] nor [Stream.Receive] may
// be called again.
func (s *Stream) Fail(err error) {
	if !s.over() {
		s.condemn(err)
		s.abandonAll()
		s.engine.flush()
	}
}

// condemn marks the stream as failed. The caller must then call abandonAll.
func (s *Stream) condemn(err error) {
	s.engine.retire(s)
	s.failure = cmp.Or(s.failure, err)
}

func (s *Stream) abandonAll() {
	for f := s.takeFeed(true); f != nil; f = s.takeFeed(true) {
		s.abandon(f)
		s.engine.pace()
	}
}

// abandon ends the subscribers of f, which is gone, with the stream's failure. If the cluster has
// changed, those that have no cursor in the old cluster lose nothing, and start again on a new stream.
func (s *Stream) abandon(f *feed) {
	e, changed := s.engine, errors.Is(s.failure, health.ErrClusterChanged)
	for sub := range f.everyone() {
		if !changed || sub.opened || sub.heir || max(sub.cursor, f.from) > 0 {
			e.end(sub, Ending{Err: s.failure})
		}
		e.pace()
	}
	if sub := f.subscribers.Front(); sub != nil {
		e.freeSlot(f)
		f.cursor, f.origin = sub.cursor, watched
		e.restart(f)
	}
}

// observe notes a response's header. It reports false if the response comes from
// another cluster, in which case s is over.
func (s *Stream) observe(h wire.Header) bool {
	s.conn.head = max(s.conn.head, h.Revision)
	err := s.engine.history.Observe(h.ClusterID, h.Revision)
	if err != nil {
		s.engine.clusterChanged(err)
	}
	return err == nil
}

// RolledBack says that the cluster has lost the history was, which this stream had reported in its
// status. Every watch that depends on that history ends with err.
func (s *Stream) RolledBack(was health.History, err error) {
	if e := s.engine; !s.over() && e.history.ClusterID == was.ClusterID && e.history.Revision >= was.Revision {
		e.clusterChanged(err)
		e.flush()
	}
}

// clusterChanged ends every subscriber that has a cursor in the old history.
func (e *Engine) clusterChanged(err error) {
	e.history, e.readableKey = health.History{}, ""
	streams := slices.Clone(e.streams)
	for _, s := range streams {
		s.condemn(err)
	}
	e.pauses.closed++
	for f := range e.pauses.parked.All() {
		e.endAll(f, Ending{Err: err})
	}
	e.pauses.closed--
	for _, s := range streams {
		s.abandonAll()
	}
}

// RejectOversized ends with err the watches whose create in flight has the given size, and
// reports whether there are any. Call it just before [Stream.Disconnect].
func (s *Stream) RejectOversized(size int, err error) (found bool) {
	// The server reads requests in order, so the oversized one is among the first few that are
	// unanswered.
	for n := 0; n < s.conn.inflight.Len() && !s.over(); n++ {
		if c := s.conn.inflight.At(n); c.feed != nil && c.purpose != probe && c.purpose != passenger && c.feed.spec.CouldHaveSize(size) {
			s.engine.endAll(c.feed, Ending{Err: err})
			found = true
		}
		s.engine.pace()
	}
	return found
}

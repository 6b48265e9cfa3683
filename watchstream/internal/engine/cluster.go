package engine

import (
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// observe notes a response's header. It reports false if the response comes from
// another cluster, in which case s has stopped.
func (s *Stream) observe(h wire.Header) bool {
	s.conn.head = max(s.conn.head, h.Revision)
	err := s.engine.history.Observe(h.ClusterID, h.Revision)
	if err != nil {
		s.engine.clusterChanged(err)
	}
	return err == nil
}

// RolledBack says that the cluster no longer has the given history, which was the stream's.
func (s *Stream) RolledBack(was health.History, err error) {
	if e := s.engine; !s.stopped && e.history.ClusterID == was.ClusterID && e.history.Revision >= was.Revision {
		e.clusterChanged(err)
		e.flush()
	}
}

// clusterChanged ends every subscriber that has a cursor in the old history. Those
// that have yet to open, and asked for no revision of it, start again on a new stream.
func (e *Engine) clusterChanged(err error) {
	e.history, e.readableKey, e.current = health.History{}, "", nil
	ending := Ending{Err: err}
	for f := range e.pauses.parked.All() {
		e.endAll(f, ending)
	}
	for _, s := range slices.Clone(e.streams) {
		for f := s.takeFeed(true); f != nil; f = s.takeFeed(true) {
			for sub := range f.subscribers.All() {
				if sub.opened || sub.cursor > 0 || sub.heir {
					e.end(sub, ending)
				}
			}
			e.requeue(f)
		}
		s.failure = err
		s.flush()
	}
}

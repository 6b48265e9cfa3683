package engine

import (
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// timeline is the history of the cluster that the cursors refer to.
type timeline struct {
	wire.History
	// oldestKept is just above the highest cursor that a second source has failed to start from.
	oldestKept int64
	// era counts the histories that have been lost, and loss is the error for the latest.
	era  uint16
	loss error
}

// keeps reports false if it is known that no source can start from cursor.
func (t *timeline) keeps(cursor int64) bool { return cursor >= t.oldestKept }

// hasLost reports whether f depends on a history that is lost. A feed that has yet to open from the
// present depends on none.
func (t *timeline) hasLost(f *feed) bool { return f.era != t.era && (f.opened || f.cursor > 0) }

// observe notes a response's header. It reports false if the response comes from another cluster, in
// which case s is closed.
func (s *Stream) observe(h wire.Header) bool {
	if h.Revision > s.head { // so it works, whatever failover has yet to find out
		s.head, s.failingFor = h.Revision, 0
	}
	err := s.engine.timeline.Observe(h)
	if err != nil {
		s.engine.loseHistory(err)
	}
	return err == nil
}

// RolledBack says that the cluster has lost the history was, which this stream had reported. Every watch
// that depends on that history ends with err.
func (s *Stream) RolledBack(was wire.History, err error) {
	e := s.engine
	if s.role != closed && e.timeline.ClusterID == was.ClusterID && e.timeline.Revision >= was.Revision {
		e.loseHistory(err)
		e.finishCall()
	}
}

// loseHistory begins a new era, and closes all streams. Each feed of the old era then ends when it is
// next placed: at once, or if it is paused, when its backlog has been read.
func (e *Engine) loseHistory(err error) {
	e.timeline = timeline{era: e.timeline.era + 1, loss: err}
	e.readableKey, e.untrustedProgress = "", 0
	for _, s := range slices.Clone(e.streams) {
		if s.role != closed {
			s.close(err)
		}
	}
}

package engine

import (
	"fmt"
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// cluster is the history that the engine's cursors refer to.
type cluster struct {
	id uint64 // 0 while unknown
	// seen is the highest revision that the cluster has shown.
	seen int64
	// readableKey is the key of a watch that the server permitted.
	readableKey string
}

func (c *cluster) permitted(spec wire.Spec) {
	c.readableKey = max(spec.Key, "\x00") // which is how etcd reads an empty key
}

// observe notes a response's header. It reports false if the response comes from
// another cluster, in which case s has stopped.
func (s *Stream) observe(h wire.Header) bool {
	c := &s.engine.cluster
	s.conn.head = max(s.conn.head, h.Revision)
	if h.ClusterID == 0 {
		return true // made up by a proxy, revision and all
	}
	if c.id != 0 && c.id != h.ClusterID {
		s.engine.clusterChanged(fmt.Errorf("%w: its id was %x and is now %x", ErrClusterChanged, c.id, h.ClusterID))
		return false
	}
	c.id, c.seen = h.ClusterID, max(c.seen, h.Revision)
	return true
}

// Verify takes the revision of a linearizable read that began after before was taken.
// A member may lag, but such a read is below an earlier revision only after a rollback.
func (s *Stream) Verify(before Status, revision int64) {
	if s.stopped || revision >= before.Seen {
		return
	}
	s.engine.clusterChanged(fmt.Errorf("%w: it was at revision %d and is now at %d", ErrClusterChanged, before.Seen, revision))
	s.engine.flush(s)
}

// clusterChanged ends every subscriber that has a cursor in the old history. Those
// that have yet to open, and asked for no revision of it, start again on a new stream.
func (e *Engine) clusterChanged(err error) {
	e.cluster, e.current = cluster{}, nil
	ending := Ending{Err: err}
	for f := range e.pauses.parked.All() {
		e.endAll(f, ending)
	}
	for _, s := range slices.Clone(e.streams) {
		for f := s.takeFeed(true); f != nil; f = s.takeFeed(true) {
			for sub := range f.subscribers.All() {
				if sub.opened || sub.cursor > 0 {
					e.end(sub, ending)
				}
			}
			e.requeue(f)
		}
		s.flush()
	}
}

package engine

import "github.com/watchstream/etcdwatch/watchstream/internal/wire"

// A checkpoint is a progress notice that the engine makes itself, from a subscriber's position.
// It costs no request, because [Stream.Refresh] keeps positions fresh anyway.
//
// Checkpoints are given only at the end of [Stream.Receive]. Anywhere else, they could run while
// another pass over the stream rests, between a notice and the move of the cursor that goes with
// it, and so take a subscriber's progress back.

// CheckpointSink is a [Sink] that takes checkpoints. Others get none.
type CheckpointSink interface {
	// Checkpoint says that the sink has been given every event up to the revision in h.
	// The sink may ignore it.
	Checkpoint(h wire.Header)
}

// checkpointDue reports whether the latest refresh has finished. If etcd withholds progress
// until the next refresh, it reports true then, since events may have moved the cursors.
func (c *connection) checkpointDue() bool {
	return c.refreshes > 1 || (c.refreshes == 1 && c.progress.need == notNeeded)
}

// checkpoint gives one to each subscriber that asked for periodic progress. Of h it uses all but the revision.
func (s *Stream) checkpoint(h wire.Header) {
	s.conn.refreshes = 0
	give := func(sub *Subscriber) {
		at := sub.position()
		// A watch from a future revision has a position that the store has yet to reach.
		known := at > 0 && at <= s.conn.head && at >= s.engine.untrustedProgress
		if sink, ok := sub.sink.(CheckpointSink); ok && known && sub.opened {
			sink.Checkpoint(h.At(at))
		}
	}
	for f := range paced(s, s.conn.live.All()) {
		if f.spec.ProgressNotify {
			s.walk(f, give)
		}
		if f.hasRiders() {
			for rider := range paced(s, f.deck.riders.All()) {
				if rider.spec.ProgressNotify {
					s.walk(rider, give)
				}
			}
		}
	}
}

// covers reports whether a feed for inner could ride on one for host. A rider gets none of etcd's
// periodic notices, so one that wants them may ride only if checkpoints take their place.
func (e *Engine) covers(host *wire.Spec, inner wire.Spec) bool {
	inner.ProgressNotify = inner.ProgressNotify && !e.config.Checkpoints
	return host.Covers(&inner)
}

// withholdsCheckpoints reports whether the server is one on which no checkpoint can be given.
// Riders that came from a better one must then leave their host, to get its periodic notices.
func (s *Stream) withholdsCheckpoints() bool {
	return s.engine.config.Checkpoints && s.conn.dialect != wire.Unknown && s.conn.dialect != wire.Etcd
}

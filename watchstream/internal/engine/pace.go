package engine

import "iter"

// A long pass calls Config.Rest between slices, and anything may happen meanwhile, except that
// its own stream gets another response or a new connection. So a pass holds nothing across a
// step but its place in a [collection.WalkList], and checks again whatever else it relies on.

// pace counts one step of a pass, and rests after each slice of them.
func (e *Engine) pace() {
	if e.config.steps++; e.config.steps >= e.config.Slice {
		e.config.Rest()
		e.config.steps = 0
	}
}

// paced is a pass that gives up if s fails, as that takes over all of its feeds.
func paced[T any](s *Stream, all iter.Seq[T]) iter.Seq[T] {
	return func(yield func(T) bool) {
		for v := range all {
			if s.failure != nil || !yield(v) {
				return
			}
			s.engine.pace()
		}
	}
}

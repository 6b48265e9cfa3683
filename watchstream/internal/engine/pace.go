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

// walk is a paced pass over the subscribers of f. Unlike paced it allocates nothing, which
// matters where it runs for every feed or every response.
func (s *Stream) walk(f *feed, do func(*Subscriber)) {
	for sub := range f.subscribers.All() {
		if s.failure != nil {
			return
		}
		do(sub)
		s.engine.pace()
	}
}

// walkWithRiders goes on to the subscribers of the riders of f.
func (s *Stream) walkWithRiders(f *feed, do func(*Subscriber)) {
	if s.walk(f, do); f.hasRiders() {
		for rider := range f.deck.riders.All() {
			if s.failure != nil {
				return
			}
			s.walk(rider, do)
		}
	}
}

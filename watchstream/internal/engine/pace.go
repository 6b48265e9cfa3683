package engine

import "iter"

// A long pass calls Config.Rest between slices, which releases the mutex. Anything may happen
// meanwhile, except that the pass's own stream gets another response or a new connection. So across a
// step, a pass may rely only on its place in a [collection.WalkList], and must check everything else
// again.

// pace counts one step of a pass, and rests after each slice of them.
func (e *Engine) pace() {
	if e.config.steps++; e.config.steps >= e.config.Slice {
		e.config.Rest()
		e.config.steps = 0
	}
}

// paced makes a pass of a loop over all. It stops early if s fails, as the failure then deals with all
// its feeds.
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

// walkWithRiders is walk for f and for each of its riders.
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

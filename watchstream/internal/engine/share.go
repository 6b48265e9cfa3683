package engine

import (
	"hash/maphash"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Identical watches, which are called twins, come to share a feed in one of three ways.
//
// Those that ask before anything has been sent for the first of them get its feed.
//
// A later one that needs no history waits for a barrier: a create that repeats the id of the shared
// source. etcd checks the user's permission, refuses the duplicate id, and puts its revision in the
// refusal. That is all that the newcomer needs in order to join.
//
// Any other gets a source of its own, and merges into the shared feed once it is synced.

// Feeds and sources are indexed by a hash of their spec, which takes a fifth of the memory. Every
// lookup compares the spec too, so a collision only loses a chance to share.
var seed = maphash.MakeSeed()

func hash(s wire.Spec) uint64 { return maphash.Comparable(seed, s) }

func (f *feed) unsentKey() uint64 { return hash(f.spec) + uint64(f.cursor) }

// begin gives a new feed or a refill its first source, and lets twins find it until that is sent.
func (e *Engine) begin(f *feed) {
	if e.config.Share {
		e.unsent.Set(f.unsentKey(), f)
		f.joinable = true
	}
	e.place(f)
}

// unsentTwin returns a feed that would send the same create as f and has yet to, or nil.
func (e *Engine) unsentTwin(f *feed) *feed {
	if e.unsent.Len() == 0 {
		return nil
	}
	twin := e.unsent.Get(f.unsentKey())
	if twin == nil || twin.spec != f.spec || twin.cursor != f.cursor || twin.opened != f.opened || twin.era != f.era {
		return nil
	}
	if src := twin.sources[0]; src == nil || src.stream.role == closed { // it may be about to end with its stream
		return nil
	}
	return twin
}

func (e *Engine) forgetUnsent(f *feed) {
	if !f.joinable {
		return
	}
	f.joinable = false
	if key := f.unsentKey(); e.unsent.Get(key) == f {
		e.unsent.Delete(key)
	}
}

// shareKey keeps the feed of a shared prefix apart from an ordinary one of the same range.
func shareKey(spec wire.Spec, isPrefix bool) uint64 {
	if isPrefix {
		return ^hash(spec)
	}
	return hash(spec)
}

// sharedSource returns the source on s that others may join for that spec, or nil. It is being created
// from the present, or is synced.
func (s *Stream) sharedSource(spec wire.Spec, isPrefix bool) *source {
	if src := s.shared.Get(shareKey(spec, isPrefix)); src != nil && src.feed.spec == spec && src.feed.isPrefix() == isPrefix {
		return src
	}
	return nil
}

func (s *Stream) shares() bool { return s.engine.config.Share && s.server.OrderedCreates }

func (s *Stream) takesBarriers() bool { return s.shares() && s.server.Barriers && s.ids != ignored }

// makeShared makes src the shared source for its spec, unless there is one.
func (s *Stream) makeShared(src *source) {
	if key := shareKey(src.feed.spec, src.feed.isPrefix()); s.shares() && s.shared.Get(key) == nil {
		s.shared.Set(key, src)
		src.shared = true
	}
}

func (s *Stream) unshare(src *source) {
	if src.shared {
		s.shared.Delete(shareKey(src.feed.spec, src.feed.isPrefix()))
		src.shared = false
	}
}

// join has the feed of src, which waited for a barrier, join that of target. The barrier has shown that
// it is permitted at the revision in h. join does nothing if target cannot supply all that it needs.
func (s *Stream) join(src, target *source, h wire.Header) {
	e, f := s.engine, src.feed
	if target == nil || target.feed == nil || target.feed.cursor > max(s.head, e.timeline.Revision) {
		return
	}
	// Later events may have overtaken the answer. The newcomers need not get those, as they were written
	// before their Watch calls returned.
	h.Revision = max(h.Revision, target.feed.cursor)
	if f.opened || (f.cursor != now && f.cursor < h.Revision) {
		return
	}
	e.open(f, h, h.Revision)
	e.merge(f, target.feed)
}

// share merges the feed of src, which is synced, into another that can supply it. If there is none, src
// is offered to later ones.
func (s *Stream) share(src *source) {
	f := src.feed
	if !s.shares() || f.cursor > s.head { // the last is a watch from a future revision
		return
	}
	target := s.prefixSourceFor(f)
	if target == nil && !src.shared {
		target = s.sharedSource(f.spec, f.isPrefix())
	}
	switch {
	case target == nil && !src.shared:
		s.makeShared(src)
	case target == nil:
	case target.state == watching && target.feed.cursor <= f.cursor:
		s.engine.merge(f, target.feed)
	default:
		s.progress.need = due // which will bring both to the same cursor
	}
}

// merge has into adopt the subscribers of f, whose cursor is not below its own.
func (e *Engine) merge(f, into *feed) {
	e.dropSources(f)
	e.freeSlot(f)
	f.state = merging
	e.post(into, news{kind: adoption, adopted: f})
}

// adoptNext takes one step in moving the subscribers of other to f.
func (e *Engine) adoptNext(f, other *feed) (done bool) {
	switch {
	case other.outbox != nil: // they must first have their own news
		other.step(e)
		return false
	case other.unused():
		return true
	case !f.isPrefix():
		e.move(other.subscribers.Front(), f)
		return other.unused()
	case !other.isPrefix():
		e.addPart(f, other)
		return true
	default:
		e.takePart(f, other)
		return other.unused()
	}
}

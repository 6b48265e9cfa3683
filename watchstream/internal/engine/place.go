package engine

import "math"

// maxLiveGap is how many revisions in the past a source on the live stream may start. A watch that
// follows a read is usually that close.
const maxLiveGap = 16

// everyone, as the position up to which subscribers end, spares none.
const everyone = math.MaxInt64

// place gives f the sources that it should have, and drops one that it no longer needs. It is called
// whenever a source of f is created, advances or is lost, and whenever the stream of one is to leave.
func (e *Engine) place(f *feed) {
	switch {
	case f.state != active:
		return
	case f.unused() || e.watches == 0:
		e.removeIfUnused(f)
		return
	case e.timeline.hasLost(f):
		e.end(f, Ending{Err: e.timeline.loss}, everyone)
		return
	}
	f.era = e.timeline.era
	if src := f.surplusSource(); src != nil {
		src.drop()
	}
	if f.sources[0] == nil {
		e.addFirstSource(f)
	}
	if only := f.sources[0]; only != nil && f.sources[1] == nil && e.allowsSecondSource(f) {
		if s := e.obtainSecondStream(only); s != nil {
			s.addSource(f)
		}
	}
}

func (e *Engine) addFirstSource(f *feed) {
	if f.cursor == now && f.opened {
		e.end(f, Ending{Err: errNoCursor}, everyone)
		return
	}
	f.noSecondSource = false
	e.obtainHome(f).addSource(f)
}

// belongs reports whether src is on a stream where it can stay.
func (src *source) belongs() bool {
	switch src.stream.role {
	case live, standby, kept:
		return true
	case catchUp:
		return !src.synced
	default:
		return false
	}
}

// proven reports whether the feed can rely on src alone.
func (src *source) proven() bool {
	aged := src.age == provenAge && src.stream.engine.timeline.keeps(src.cursor)
	return src.works() && (src.synced || aged)
}

// surplusSource returns the one of two sources that f can do without, or nil. A source that is to go
// stays until the other is proven. If both are to go, the worse goes at once, to make room for a third.
func (f *feed) surplusSource() *source {
	older, newer := f.sources[0], f.sources[1]
	switch {
	case newer == nil:
	case !older.belongs() && !newer.belongs():
		if newer.outdoes(older) {
			return older
		}
		return newer
	case !older.belongs() && newer.proven():
		return older
	case !newer.belongs() && older.proven():
		return newer
	case older.belongs() && older.proven() && older.stream.role != standby && newer.stream.role != standby:
		return newer // the older one's stream has changed its role
	}
	return nil
}

func (src *source) outdoes(other *source) bool {
	if src.proven() {
		return !other.proven() || src.cursor >= other.cursor
	}
	return src.works() && !other.works()
}

// allowsSecondSource reports false if it is known that a second source of f would fail.
func (e *Engine) allowsSecondSource(f *feed) bool {
	resumable := e.timeline.keeps(f.cursor) || !f.opened
	return resumable && !f.noSecondSource && e.mayRenewToken()
}

// obtainSecondStream returns the stream on which the feed of src needs another source, and opens it if
// need be. It returns nil if the feed needs none now.
func (e *Engine) obtainSecondStream(src *source) *Stream {
	f, s := src.feed, src.stream
	switch {
	case s.role == standby:
		return e.streamIn(live)
	case s.role == live && f.placement == current:
		return e.streamIn(standby)
	case src.belongs():
		return nil
	case s.failing || s.role == closed || src.state != watching:
		return e.obtainHome(f)
	case s.role == catchUp && e.streamIn(live) == nil:
		return nil // this stream is about to become the live one: see [Stream.tidy]
	// There is no hurry. Wait until the new source would have next to no history to fetch. Even that makes
	// etcd drop progress requests for a moment, so one source after another must not keep a caller waiting.
	case s.server.TrueRevisions && src.synced && src.cursor >= s.head-maxLiveGap && !e.liveStreamKeepsCallersWaiting():
		return e.obtainHome(f)
	default:
		s.progress.need = due
		return nil
	}
}

// obtainHome returns the stream that new sources of f belong on, and opens it if need be.
//
// etcd sends a stream's responses one after another, and answers no progress request while one of its
// watchers is catching up. So a feed with history to fetch goes to the catch-up stream. Each new
// stream can cost a login, so one that is free changes its role instead.
func (e *Engine) obtainHome(f *feed) *Stream {
	wanted, other := live, catchUp
	if e.isBehind(f) {
		wanted, other = catchUp, live
	}
	if s := e.streamIn(wanted); s != nil {
		return s
	}
	if s := e.streamIn(other); s != nil && s.free() {
		s.become(wanted)
		return s
	}
	return e.start(wanted, nil)
}

// isBehind reports whether f belongs on the catch-up stream. Nothing does on a server that takes one
// create at a time, where coming back would be slow.
func (e *Engine) isBehind(f *feed) bool {
	if !e.server.OrderedCreates || f.placement == current {
		return false
	}
	return f.placement == refill || (f.cursor >= 0 && f.cursor < e.timeline.Revision-maxLiveGap)
}

// replace drops src, and gives its feed another source if it needs one.
func (e *Engine) replace(src *source) {
	f := src.feed
	src.drop()
	e.place(f)
}

// sourceFailed is called when a source of f has failed and is gone. If another works, or is on its way to
// an answer of its own, f goes on with that alone. If not, the subscribers end whose position is at or below upTo.
func (e *Engine) sourceFailed(f *feed, why Ending, upTo int64) {
	other := f.sources[0]
	if other == nil || (!other.works() && other.stream.role != live && other.stream.role != catchUp) {
		e.end(f, why, upTo)
		return
	}
	if why.CompactRevision != 0 {
		e.timeline.oldestKept = max(e.timeline.oldestKept, upTo+1)
	} else {
		f.noSecondSource = true
		other.stream.reviewLater()
	}
	e.place(f)
}

// fail drops src, which cannot go on for the given reason.
func (e *Engine) fail(src *source, why Ending, upTo int64) {
	f := src.feed
	src.drop()
	e.sourceFailed(f, why, upTo)
}

// settle is called when src has been created or has advanced.
func (s *Stream) settle(src *source) {
	e, f := s.engine, src.feed
	e.place(f)
	switch {
	case src.feed == nil || src.state != watching:
	case f.isPrefix() && f.sources[1] == nil && e.config.Checkpoints && !s.server.TrustedProgress:
		e.end(f, Ending{}, everyone) // its parts get no checkpoints here, so they need etcd's periodic notices
	case src.synced && src.belongs():
		s.share(src)
	}
}

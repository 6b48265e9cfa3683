package engine

import (
	"cmp"
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Streams have roles. etcd sends a stream's responses one after another, and answers no progress
// request while one of its watches is catching up. So the live stream takes nothing bulky: a
// feed with history to fetch goes to the catch-up stream, and is handed over when it is done.
//
// For a client with a password, each new stream costs a login. So a stream that is free changes its
// role to save opening another, and feeds that resume after a reconnect stay on one stream.

const (
	// maxLiveGap is how many revisions a feed on the live stream may start in the past. A watch
	// that follows a read is usually that close.
	maxLiveGap = 16
	// lingerVisits is how many visits a stream without watches is kept for, while another has some.
	lingerVisits = 4
)

// bulky reports whether f belongs on the catch-up stream. Nothing does on a server that chooses its
// own watch ids, since feeds cannot be handed back there.
func (e *Engine) bulky(f *feed) bool {
	switch {
	case e.dialect < wire.OldEtcd || f.origin == resumed:
		return false
	case f.origin >= refill:
		return true
	default:
		return f.from >= 0 && f.from < e.history.Revision-maxLiveGap
	}
}

// home returns the stream that the unsent feed f belongs on.
func (e *Engine) home(f *feed) *Stream {
	role, other := &e.live, &e.catchUp
	if e.bulky(f) {
		role, other = other, role
	}
	if *role == nil && *other != nil && (*other).free() {
		*role, *other = *other, nil
	}
	if *role == nil {
		*role = e.start()
	}
	return *role
}

// free reports whether the stream has nothing on the server, and nothing bulky on its way.
func (s *Stream) free() bool {
	return s.watches == 0 || (s == s.engine.live && s.conn.live.Empty() && s.conn.creating == 0)
}

func (e *Engine) start() *Stream {
	s := &Stream{engine: e, attempt: e.tokenRefusals, queue: control.New[feed](&e.config.Counters.Counters)}
	e.streams = append(e.streams, s)
	e.config.Counters.Streams++
	s.driver = e.host.Start(s)
	return s
}

// retired reports whether the stream has no role, and so gets no more feeds.
func (s *Stream) retired() bool { return s != s.engine.live && s != s.engine.catchUp }

func (e *Engine) retire(s *Stream) {
	switch s {
	case e.live:
		e.live = nil
	case e.catchUp:
		e.catchUp, s.leaving = nil, true
	}
}

// caughtUp turns a catch-up stream with nothing left to fetch into the live stream, if there is none.
// A stream that is handing over is left as it is: its heirs could come back to it, and keep its feeds
// alive for ever.
func (s *Stream) caughtUp() {
	if e := s.engine; s == e.catchUp && e.live == nil && s.conn.heirs.Len() == 0 && s.conn.creating == 0 && s.queue.NextCreate() == nil {
		e.live, e.catchUp = s, nil
	}
}

// lapse retires a stream whose token has been refused. Its live feeds go on without a token, and
// moving them would cost the server a create each. So the largest of the retired streams stays as it
// is, and only the others are handed over.
func (e *Engine) lapse(s *Stream) {
	e.tokenRefusals++
	e.retire(s)
	staying := slices.DeleteFunc(slices.Clone(e.streams), func(s *Stream) bool { return !s.retired() || s.leaving })
	slices.SortStableFunc(staying, func(a, b *Stream) int { return b.watches - a.watches })
	for _, smaller := range staying[min(1, len(staying)):] {
		smaller.leave()
	}
}

// wanted reports whether a stream without watches is to be kept.
func (s *Stream) wanted() bool {
	e := s.engine
	// While any watch is paused, one stream stays open so that a rollback is still noticed.
	if s == cmp.Or(e.live, e.catchUp) && !e.pauses.parked.Empty() {
		return true
	}
	return !s.retired() && e.watches > 0 && s.conn.dialect != wire.Unknown && s.idleVisits < lingerVisits
}

package engine

import (
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A stream keeps the token that it was opened with. Once that has expired, its watchers go on, but the
// server refuses new ones.

// maxTokenRefusals is how many streams are tried for a client without a password, for which a new
// stream may bring no new token.
const maxTokenRefusals = 3

// mayRenewToken reports whether a refused token is worth another stream.
func (e *Engine) mayRenewToken() bool {
	return e.config.HasPassword || e.tokenRefusals < maxTokenRefusals
}

// tokenRefused takes the news that the token of s has expired. It reports whether the create that was
// refused is to be tried on another stream.
func (s *Stream) tokenRefused() (retry bool) {
	e := s.engine
	if !s.takesSources() {
		return true
	}
	if !e.mayRenewToken() {
		return false
	}
	e.tokenRefusals++
	if s.role != live || e.config.Standby {
		s.leave()
		return true
	}
	// Moving a feed costs the server a create. So of two such streams the larger stays as it is.
	other := e.streamIn(kept)
	s.become(kept)
	s.evictUnsent()
	if other != nil {
		slices.MinFunc([]*Stream{s, other}, func(a, b *Stream) int { return a.watches - b.watches }).leave()
	}
	return true
}

// ReadableKey returns a key that the user may read, or "" if none is known.
func (s *Stream) ReadableKey() string { return s.engine.readableKey }

// DoubtReadableKey says that a read of [Stream.ReadableKey] was refused, and picks another feed's key.
// etcd ends no watcher when a permission is revoked, so a source is no proof that its key is still
// readable.
func (s *Stream) DoubtReadableKey() {
	src := s.sent.Front()
	if src == nil {
		return
	}
	if src.state == watching {
		s.engine.permitted(&src.feed.spec)
	}
	if !s.Busy() { // a pass would miss it
		s.sent.Rotate()
	}
}

// permitted records that the server has accepted a create for spec.
func (e *Engine) permitted(spec *wire.Spec) { e.readableKey = spec.Start() }

// AwaitsTokenCheck reports whether the server owes s its first answer that depends on the token.
func (s *Stream) AwaitsTokenCheck() bool {
	return s.role != closed && !s.tokenRead && s.inflight.Len() > 0 && s.inflight.First().purpose != probe
}

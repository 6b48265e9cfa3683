package engine

import (
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// To board is to become a rider. A new feed boards by way of a barrier (see share.go) for the host's
// whole range. A user who may read that range may read any part of it, so one barrier serves all the
// feeds that are waiting when it is sent. They are queued behind it as passengers: they count as
// creates in flight, but nothing is sent for them.
//
// A feed that already has its own watch on the server boards once progress has brought it level with
// the host.

// hostFor returns the creating or live feed of the widest shared prefix that f could ride on, or nil.
func (s *Stream) hostFor(f *feed) *feed {
	for _, prefix := range s.engine.config.SharedPrefixes {
		for _, prevKV := range [...]bool{false, true} {
			prefix.PrevKV = prevKV
			if prefix == f.spec { // f is itself the feed of a prefix, or its twin
				return nil
			}
			if host := s.primaryOf(prefix); host != nil && s.engine.covers(&prefix, f.spec) {
				return host
			}
		}
	}
	return nil
}

// sharedPrefixFor returns the shared prefix that f could ride on, if there is one.
func (s *Stream) sharedPrefixFor(f *feed) (wire.Spec, bool) {
	for _, prefix := range s.engine.config.SharedPrefixes {
		denied := slices.Contains(s.conn.denied, prefix.Key)
		if prefix.PrevKV = f.spec.PrevKV; !denied && s.engine.covers(&prefix, f.spec) {
			return prefix, prefix != f.spec
		}
	}
	return wire.Spec{}, false
}

// isSharedPrefix reports whether f watches a shared prefix.
func (s *Stream) isSharedPrefix(f *feed) bool {
	spec := f.spec
	spec.PrevKV = false
	return slices.Contains(s.engine.config.SharedPrefixes, spec)
}

func (s *Stream) mayBoard(f *feed) bool {
	return s.shares() && s.takesBarriers() && s == s.engine.live && !f.hasRiders()
}

// embark makes f a passenger if it has a host or can be given one, and reports whether it did. *last
// is the host named by the latest request in buf, if any. If f has the same host, it needs no barrier
// of its own.
func (s *Stream) embark(buf *[]wire.Request, f *feed, last **feed) bool {
	if !s.mayBoard(f) || f.origin != watched || s.purposeOf(f) != fromPresent {
		return false
	}
	host := s.hostFor(f)
	if host == nil {
		prefix, ok := s.sharedPrefixFor(f)
		if !ok {
			return false
		}
		host = s.sendPrefix(buf, prefix)
	} else if host != *last {
		s.sent(create{purpose: barrier, id: host.id})
		*buf = append(*buf, wire.Request{Kind: wire.Create, ID: host.id, Spec: host.spec})
	}
	*last = host
	s.sent(create{feed: f, purpose: passenger, id: host.id})
	return true
}

func (conn *connection) hasPassenger() bool {
	return conn.inflight.Len() > 0 && conn.inflight.Front().purpose == passenger
}

// seatPassengers deals with the passengers behind a create that was answered at the revision in h. If
// the answer showed that the user may read the host's range, they board. If not, each is created by
// itself.
func (s *Stream) seatPassengers(permitted bool, h wire.Header) {
	for s.conn.hasPassenger() && !s.over() {
		c := s.takeCreate()
		if host := s.conn.byID.Get(c.id); permitted && c.feed.size > 0 {
			s.join(c.feed, host, h)
		} else {
			s.engine.requeue(c.feed, measured)
		}
		s.engine.pace()
	}
}

// deny notes that the user may not read all of a shared prefix.
func (s *Stream) deny(f *feed) {
	if s.isSharedPrefix(f) && !slices.Contains(s.conn.denied, f.spec.Key) {
		s.conn.denied = append(s.conn.denied, f.spec.Key)
		s.engine.config.PrefixDenied(f.spec.Key)
	}
}

// regroup is called for each live feed when progress has come. It has f board a host, or has
// its riders leave it.
func (s *Stream) regroup(f *feed) {
	switch {
	case f.state != live || f.cursor < f.createdAt || s.over():
	case f.size == 0: // a shared prefix that nobody has boarded after all
		s.engine.drop(f)
	case f.hasRiders():
		s.handOverRiders(f)
	case s.mayBoard(f):
		s.board(f)
	}
}

// handOverRiders takes the next step for each rider of f that must leave it, or has begun to.
func (s *Stream) handOverRiders(f *feed) {
	all := s.ridersMustLeave(f)
	if !all && s.conn.heirs.Len() == 0 {
		return
	}
	for rider := range paced(s, f.deck.riders.All()) {
		if all || s.conn.heirs.Get(rider) != nil {
			s.handOver(rider)
		}
	}
}

// ridersMustLeave reports whether the riders of f belong elsewhere: on another stream if this one is
// being emptied, or on the primary if f is a second feed of its prefix.
func (s *Stream) ridersMustLeave(f *feed) bool {
	e := s.engine
	duplicate := f.subscribers.Empty() && s.primaryOf(f.spec) != f
	return duplicate || s.leaving || (s == e.catchUp && e.live != nil)
}

// board has the live feed f ride on its host, once that is level with it. If there is no host yet, it
// asks for one.
func (s *Stream) board(f *feed) {
	if host := s.hostFor(f); host != nil {
		if host.state == live && host.cursor <= f.cursor {
			s.merge(f, host)
		}
	} else if prefix, ok := s.sharedPrefixFor(f); ok && !slices.Contains(s.conn.wanted, prefix) {
		s.conn.wanted = append(s.conn.wanted, prefix)
	}
}

// sendPrefix creates the feed for a shared prefix. It has no subscriber of its own.
func (s *Stream) sendPrefix(buf *[]wire.Request, prefix wire.Spec) *feed {
	host := &feed{spec: prefix, stream: s, from: now, cursor: now, createdAt: never, origin: forPrefix}
	*buf = append(*buf, s.sendCreate(host))
	return host
}

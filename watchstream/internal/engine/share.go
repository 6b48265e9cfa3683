package engine

import "github.com/watchstream/etcdwatch/watchstream/internal/wire"

// Twins come to share a feed in one of two ways.
//
// A feed that needs nothing from the past is sent as a barrier: a create that
// repeats the id of its primary. etcd checks the permission, refuses the id, and
// stamps the refusal with its revision, which is all that a joiner needs.
//
// Any other feed becomes a watch of its own, and merges once it has caught up.

// primaryOf returns the feed that twins of f merge into, or nil. It is creating or live.
func (s *Stream) primaryOf(f *feed) *feed {
	if p := s.conn.primaries.Get(hash(f.spec)); p != nil && p.spec == f.spec {
		return p
	}
	return nil
}

func (s *Stream) shares() bool { return s.engine.config.Share && s.conn.dialect >= wire.OldEtcd }

func (s *Stream) takesBarriers() bool {
	return s.conn.dialect == wire.Etcd && s.conn.ids != ignored && !s.conn.noBarriers
}

func (s *Stream) promote(f *feed) {
	key := hash(f.spec)
	if s.conn.primaries.Get(key) != nil {
		return // another spec has that hash
	}
	s.conn.primaries.Set(key, f)
	if f.spec.End != "" && f.spec.Valid() {
		s.conn.hosts.add(f, s.conn.visits)
		s.conn.lastHost = s.conn.visits
	}
}

func (s *Stream) demote(f *feed) {
	if key := hash(f.spec); s.conn.primaries.Get(key) == f {
		s.conn.primaries.Delete(key)
		if f.spec.End != "" {
			s.conn.hosts.remove(f)
		}
	}
}

// join acts on a barrier that the server passed at the revision in h, for f to join p,
// which may be nil.
func (s *Stream) join(f, p *feed, h wire.Header) {
	if p != nil && p.state == live && (f.from == now || max(h.Revision, p.cursor) <= f.from) {
		// Later events may have overtaken the answer. A joiner can do without them, as
		// they were written while its Watch call was still running.
		h.Revision = max(h.Revision, p.cursor)
		if s.open(f, h); !s.over() {
			f.cursor = max(f.cursor, h.Revision)
			s.merge(f, p)
		}
		if p.hasRiders() && s.evicts(p) {
			s.conn.progress.need = due
		}
	}
	s.engine.requeue(f, measured) // whoever is left
}

// settle finds a place for the live feed f once it has caught up: on the live stream, and
// there in its primary, or as the primary. Until then it would hold others back, and expose
// its twins to compaction.
func (s *Stream) settle(f *feed) {
	if f.state != live || f.cursor < f.createdAt || s.over() {
		return
	}
	if s != s.engine.live && s.passOn(f) {
		return
	}
	if f.cursor > s.conn.head || !s.shares() {
		return
	}
	switch p := s.primaryOf(f); {
	case p == f:
	case p == nil && f.hasRiders() && (f.deck.closed || (f.subscribers.Empty() && !s.keeps(f))):
	case p == nil:
		s.promote(f)
	case f.subscribers.Empty(): // it has only riders, which will leave by themselves
	case p.state == live && p.cursor <= f.cursor:
		s.merge(f, p)
	default:
		s.conn.progress.need = due // progress will bring both to the same cursor
	}
}

// merge moves the subscribers of f to a feed with the same spec, or has them ride on a wider one.
func (s *Stream) merge(f, into *feed) {
	for sub := range paced(s, f.subscribers.All()) {
		if into.state != live { // its own subscribers have all left meanwhile
			s.conn.progress.need = due
			return
		}
		to := into
		if into.spec != f.spec {
			to = into.riderFor(f.spec)
		}
		if h, ok := sub.sink.(*heir); ok && h.of == to { // it would keep its own feed alive
			h.old.disinherit(to)
		} else {
			s.engine.move(sub, to)
		}
	}
}

package engine

import "github.com/watchstream/etcdwatch/watchstream/internal/wire"

// Twins come to share a feed in one of two ways.
//
// The first feed for a spec is its primary. A later one that needs no history is sent as a barrier: a
// create that repeats the primary's id. etcd checks the user's permission, refuses the duplicate id,
// and puts its revision in the refusal. That is all that the new subscribers need in order to join the
// primary.
//
// Any other feed gets its own watch on the server, and merges into the primary once it has caught up.

// primaryOf returns the creating or live feed that has the given spec and takes its twins, or nil.
func (s *Stream) primaryOf(spec wire.Spec) *feed {
	if p := s.conn.primaries.Get(hash(spec)); p != nil && p.spec == spec {
		return p
	}
	return nil
}

func (s *Stream) shares() bool { return s.engine.config.Share && s.conn.dialect >= wire.OldEtcd }

func (s *Stream) takesBarriers() bool {
	return s.conn.dialect == wire.Etcd && s.conn.ids != ignored && !s.conn.noBarriers
}

func (s *Stream) promote(f *feed) {
	if key := hash(f.spec); s.conn.primaries.Get(key) == nil { // or else another spec has that hash
		s.conn.primaries.Set(key, f)
	}
}

func (s *Stream) demote(f *feed) {
	if key := hash(f.spec); s.conn.primaries.Get(key) == f {
		s.conn.primaries.Delete(key)
	}
}

// join moves the subscribers of f to p, after a barrier has shown at the revision in h that they are
// permitted. If p is nil or cannot take them, f is queued to be created by itself.
func (s *Stream) join(f, p *feed, h wire.Header) {
	if p != nil && p.state == live && (f.from == now || max(h.Revision, p.cursor) <= f.from) {
		// Later events may have overtaken the answer. The new subscribers need not get those, as they
		// were written before their Watch calls returned.
		h.Revision = max(h.Revision, p.cursor)
		if s.open(f, h); !s.over() {
			f.cursor = max(f.cursor, h.Revision)
			s.merge(f, p)
		}
		if p.hasRiders() && s.ridersMustLeave(p) {
			s.conn.progress.need = due
		}
	}
	s.engine.requeue(f, measured) // whoever is left
}

// settle moves the live feed f to where it belongs once it has caught up: first to the live stream,
// and there into its primary. If there is none, f becomes it. Any earlier, f would hold back the
// others on that stream, and expose its twins to compaction.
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
	switch p := s.primaryOf(f.spec); {
	case p == f:
	case p == nil:
		s.promote(f)
	case f.subscribers.Empty(): // it has only riders, which will leave by themselves
	case p.state == live && p.cursor <= f.cursor:
		s.merge(f, p)
	default:
		s.conn.progress.need = due // progress will bring both to the same cursor
	}
}

// merge moves the subscribers of f to a feed with the same spec, or has them ride on a shared prefix.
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

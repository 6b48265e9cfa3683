package engine

import (
	"cmp"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// maxTokenRefusals is how many new streams are tried for a watch whose token is refused. It applies to
// a client without a password, for which a new stream may bring no new token.
const maxTokenRefusals = 3

// idPolicy is what a server does with the ids that we choose.
type idPolicy uint8

const (
	untested idPolicy = iota
	echoed
	ignored // as by etcd 3.3
)

// repeats reports whether r cannot be the answer to c, which makes it a duplicate of an earlier
// answer.
func (conn *connection) repeats(r *pb.WatchResponse, c create) bool {
	return !wire.Refused(r) && (conn.byID.Get(r.WatchId) != nil || (conn.ids == echoed && c.id != r.WatchId))
}

// answered takes the answer to the oldest create in flight.
func (s *Stream) answered(r *pb.WatchResponse, h wire.Header) {
	conn := &s.conn
	if conn.inflight.Len() == 0 || conn.repeats(r, conn.inflight.Front()) {
		return
	}
	c := s.takeCreate()
	conn.answers++
	s.queue.Acknowledge(c.mark)
	if conn.dialect == wire.Unknown {
		s.establish(r)
	}
	s.sawAnswer(c.round, h.Revision)

	if c.purpose == probe {
		conn.probeLogged = conn.dialect == wire.OldEtcd && wire.ProbeMetAuth(r)
	}
	if c.purpose == probe && c.feed != nil {
		s.engine.requeue(c.feed, measured)
		c.feed = nil
	}
	f := c.feed
	if f == nil {
		f = &feed{stream: s} // if the server makes this watch, it is cancelled like any other that nobody wants
	}
	if wire.Refused(r) {
		s.demote(f)
		s.refused(f, c, r.CancelReason, h)
		return
	}
	if conn.ids == untested && c.id != 0 {
		conn.ids = ignored
		if c.id == r.WatchId {
			conn.ids = echoed
		}
	}
	f.id = r.WatchId
	s.created(f, c, h)
	s.seatPassengers(c.feed != nil && conn.ids == echoed, h)
	if f.size == 0 && f.state == live {
		conn.progress.need = due // on progress, older feeds board it, or else it is dropped
	}
}

// takeCreate removes the oldest create in flight. Its feed is in the state gone until the caller gives
// it another.
func (s *Stream) takeCreate() create {
	c := s.conn.inflight.Pop()
	if c.feed != nil {
		c.feed.state = gone
		s.conn.creating--
	}
	return c
}

func (s *Stream) establish(r *pb.WatchResponse) {
	s.conn.dialect = wire.DialectOf(r)
	s.engine.dialect = s.conn.dialect
	s.conn.progress.round = s.engine.progressCalls
	s.driver.Established()
}

func (s *Stream) refused(f *feed, c create, reason string, h wire.Header) {
	e := s.engine
	if c.purpose == barrier && reason == wire.DuplicateIDReason {
		if f.size > 0 {
			s.join(f, s.primaryOf(f.spec), h)
		}
		s.seatPassengers(true, h)
		return
	}
	if f.size == 0 && f.origin != forPrefix && !s.conn.hasPassenger() {
		return
	}
	ending := cancellation(h, reason)
	switch {
	case wire.StaleToken(ending.Err) && (s.retired() || e.config.HasPassword || e.tokenRefusals < maxTokenRefusals):
		if !s.retired() { // a stream keeps the token that it was opened with
			e.lapse(s)
		}
		e.requeue(f, watched)
		for s.conn.hasPassenger() {
			e.requeue(s.takeCreate().feed, watched)
		}
	case c.purpose == barrier && !wire.Denied(ending.Err):
		// This may be a refusal of the duplicate id, in words that we do not know. An ordinary create
		// will tell.
		s.conn.noBarriers = true
		e.requeue(f, measured)
	default:
		if errors.Is(ending.Err, rpctypes.ErrPermissionDenied) {
			s.deny(f)
		}
		e.endAll(f, ending)
	}
	s.seatPassengers(false, h)
}

func (s *Stream) created(f *feed, c create, h wire.Header) {
	e := s.engine
	s.conn.byID.Set(f.id, f)
	s.conn.live.Push(f)
	s.conn.feeds++
	e.config.Counters.Feeds++
	f.state, f.createdAt = live, h.Revision
	cursor := f.from
	switch {
	case f.size == 0 && f.origin != forPrefix:
		e.drop(f)
		return
	case c.purpose == fromCursor:
	case f.from != now && h.Revision > f.from: // it asked for the present, but would miss revisions: ask again from its cursor
		s.cancel(f)
		f.createdAt = never
		e.requeue(f, measured)
		return
	case h.Revision > 0:
		f.from, cursor = now, h.Revision
	case c.head > 0:
		// Some releases of kine, which serves etcd's API from SQL, give no revision here. Starting from
		// an earlier one loses nothing.
		cursor = c.head
	}
	if s.open(f, h); s.failure != nil {
		return
	}
	f.cursor = cursor
	p := &s.conn.progress
	p.reached, p.oldest = min(p.reached, f.cursor), min(cmp.Or(p.oldest, f.cursor), f.cursor)
	if (f.cursor < f.createdAt && (s.shares() || s != e.live)) || (f.hasRiders() && f.subscribers.Empty()) {
		s.conn.progress.need = due // without progress, a quiet feed is not seen to catch up, and riders do not move
	}
	if s.withholdsCheckpoints() {
		e.unload(f)
	}
	s.settle(f)
}

// open tells the subscribers of f that the server has permitted it at the revision in h.
func (s *Stream) open(f *feed, h wire.Header) {
	e := s.engine
	e.tokenRefusals = 0
	e.permitted(f.spec)
	s.walkWithRiders(f, func(sub *Subscriber) {
		sub.cursor = sub.position() // keep it, as the feed's cursor is about to be set, and a member that lags can lower it
		if !sub.opened {
			sub.opened = true
			if sub.cursor == now && h.Revision > 0 {
				sub.cursor = h.Revision
			}
			sub.sink.Open(h)
		}
		if sub.progressCalls < e.progressCalls {
			s.owe()
		}
	})
}

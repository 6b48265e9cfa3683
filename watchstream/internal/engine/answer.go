package engine

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// maxTokenRefusals is how many new streams are tried for a watch whose token is
// refused, where it is not known that a new stream brings a new token.
const maxTokenRefusals = 3

// answered takes the answer to the oldest create in flight.
func (s *Stream) answered(r *pb.WatchResponse, h wire.Header) {
	conn := &s.conn
	if conn.inflight.Len() == 0 {
		return
	}
	c, refused := conn.inflight.Front(), wire.Refused(r)
	if !refused && (conn.byID.Get(r.WatchId) != nil || (c.id != 0 && c.id != r.WatchId)) {
		return // repeats an earlier answer
	}
	conn.inflight.Pop()
	conn.answers++
	s.queue.Acknowledge(c.mark)
	if conn.dialect == wire.Unknown {
		s.establish(r)
	}
	s.sawAnswer(c.round, h.Revision)

	f := c.feed
	if f == nil {
		conn.probeLogged = conn.dialect == wire.OldEtcd && wire.ProbeMetAuth(r)
		f = &feed{stream: s} // should a server accept a probe, it is cancelled like any unwanted watch
	}
	if refused {
		s.demote(f)
		f.state = gone
		s.refused(f, c, r.CancelReason, h)
	} else {
		f.id = r.WatchId
		s.created(f, c, h)
	}
}

func (s *Stream) establish(r *pb.WatchResponse) {
	s.conn.dialect = wire.DialectOf(r)
	s.conn.progress.round = s.engine.progressCalls
	s.driver.Established()
}

func (s *Stream) refused(f *feed, c create, reason string, h wire.Header) {
	e := s.engine
	if f.subscribers.Empty() {
		return
	}
	if c.barrier && reason == wire.DuplicateIDReason {
		s.join(f, h)
		return
	}
	ending := cancellation(h, reason)
	retry := s != e.current || e.config.HasPassword || e.tokenRefusals < maxTokenRefusals
	if !wire.StaleToken(ending.Err) || !retry {
		e.endAll(f, ending)
		return
	}
	// A stream keeps the token that it was opened with. Its live feeds do not need
	// one and stay, as their revisions may be compacted. All else goes to a new stream.
	if s == e.current {
		e.tokenRefusals++
		e.retire(s)
	}
	e.requeue(f)
}

func (s *Stream) created(f *feed, c create, h wire.Header) {
	e := s.engine
	s.conn.byID.Set(f.id, f)
	s.conn.live.Push(f)
	e.config.Counters.Feeds++
	f.state, f.createdAt = live, h.Revision
	switch {
	case f.subscribers.Empty():
		e.drop(f)
		return
	case !c.fromNow:
		f.cursor = f.from
	case f.from != now && h.Revision > f.from:
		e.requeue(f) // the store has moved on, which conn.head now shows
		return
	case h.Revision > 0:
		f.from, f.cursor = now, h.Revision
	case c.head > 0:
		// Some releases of kine give no revision. An earlier one loses nothing.
		f.cursor = c.head
	}
	s.open(f, h)
	s.conn.progress.reached = min(s.conn.progress.reached, f.cursor)
	if f.cursor < f.createdAt && s.shares() {
		s.conn.progress.need = due // only progress shows that a quiet feed has caught up
	}
	s.settle(f)
}

// open tells the subscribers of f that the server has permitted it at the revision in h.
func (s *Stream) open(f *feed, h wire.Header) {
	e := s.engine
	e.tokenRefusals = 0
	e.permitted(f.spec)
	for sub := range f.subscribers.All() {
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
	}
}

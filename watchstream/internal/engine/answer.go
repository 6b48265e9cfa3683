package engine

import (
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// idPolicy is what a server does with the ids that we choose.
type idPolicy uint8

const (
	untested idPolicy = iota
	echoed
	ignored // as by etcd 3.3
)

// repeats reports whether r cannot be the answer to c, which makes it a duplicate of an earlier answer.
func (s *Stream) repeats(r *pb.WatchResponse, c *create) bool {
	return !wire.Refused(r) && (s.byID.Get(r.WatchId) != nil || (s.ids == echoed && c.id != r.WatchId))
}

// answered takes the answer to the oldest create in flight.
func (s *Stream) answered(r *pb.WatchResponse, h wire.Header) {
	if s.inflight.Len() == 0 || s.repeats(r, s.inflight.First()) {
		return
	}
	c := s.inflight.Pop()
	s.answers++
	s.tokenRead = s.tokenRead || c.purpose != probe
	s.queue.Acknowledge(c.mark)
	if c.source != nil && c.source.feed == nil {
		s.unwantedCreates--
	}
	if !s.connected {
		s.connect(r)
	}
	s.sawRevision(c.round, h.Revision)

	switch {
	case !wire.Refused(r):
		s.created(&c, r.WatchId, h)
	case c.purpose == probe:
		s.server.QuietProbes = wire.CapabilitiesOf(r).QuietProbes
		s.createEach(c.waiting)
	case c.purpose == barrier && r.CancelReason == wire.DuplicateIDReason:
		s.joinEach(c.waiting, s.byID.Get(c.id), h)
	default:
		s.refused(&c, cancellation(h, r.CancelReason))
	}
}

func (s *Stream) connect(answer *pb.WatchResponse) {
	e := s.engine
	s.connected, s.stalled, s.server = true, false, wire.CapabilitiesOf(answer)
	e.server, e.failed = s.server, false
	s.progress.round = e.progressCalls
	s.addr, s.untilProbe = s.driver.Connected(), e.config.probePeriod()
	s.scheduleTick()
}

// joinEach has the sources that waited for a create join target, or else be created themselves.
func (s *Stream) joinEach(waiting []*source, target *source, h wire.Header) {
	for _, src := range waiting {
		if src.feed != nil {
			s.join(src, target, h)
		}
	}
	s.createEach(waiting)
}

// createEach queues again those of the sources that are still waiting, each for a watcher of its own.
func (s *Stream) createEach(waiting []*source) {
	for _, src := range waiting {
		if src.feed != nil {
			s.askFromCursor(src)
		}
	}
}

// askFromCursor replaces src, now that the stream has shown how far behind its feed is.
func (s *Stream) askFromCursor(src *source) {
	if src.feed.placement == fresh {
		src.feed.placement = measured
	}
	s.engine.replace(src)
}

func (s *Stream) refused(c *create, why Ending) {
	e := s.engine
	var wanted []*source
	for _, src := range append(c.waiting, c.source) {
		if src != nil && src.feed != nil {
			src.state = waiting // the server has nothing to cancel
			wanted = append(wanted, src)
		}
	}
	if len(wanted) > 0 && wire.StaleToken(why.Err) {
		if retry := s.tokenRefused(); retry {
			for _, src := range wanted {
				e.replace(src)
			}
			return
		}
	}
	if c.purpose == barrier && !wire.Denied(why.Err) {
		s.server.Barriers = false // it may have refused the duplicate id, in words that we do not know
	}
	if src := c.source; src != nil && src.feed != nil {
		if src.feed.isPrefix() && errors.Is(why.Err, rpctypes.ErrPermissionDenied) {
			s.denyPrefix(src.feed.spec.Key)
		}
		e.fail(src, why, everyone)
	}
	s.createEach(c.waiting)
}

// created takes the news that the server has made a watcher for c.
func (s *Stream) created(c *create, id int64, h wire.Header) {
	if s.ids == untested && c.id != 0 {
		s.ids = ignored
		if c.id == id {
			s.ids = echoed
		}
	}
	src := c.source
	if src == nil {
		src = &source{stream: s}
	}
	src.id = id
	s.byID.Set(id, src)
	switch {
	case c.purpose == sweep:
		src.state = sweeping // its cancel has been sent
	case src.feed == nil:
		s.cancel(src)
	default:
		s.watch(src, c, h)
	}
	if s.ids == echoed {
		s.joinEach(c.waiting, src, h)
	} else {
		s.createEach(c.waiting)
	}
	switch {
	case src.feed == nil:
	case src.feed.unused(): // a shared prefix, which synced feeds join when progress comes
		s.progress.need = due
	default:
		s.settle(src)
	}
}

// watch puts src, which the server has just made, to work for its feed.
func (s *Stream) watch(src *source, c *create, h wire.Header) {
	e, f := s.engine, src.feed
	src.state, src.createdAt = watching, h.Revision
	s.countWatchers(+1)
	e.tokenRefusals = 0
	e.permitted(&f.spec)
	switch {
	case c.purpose == fromCursor:
	case h.Revision > 0:
		src.cursor = h.Revision
	case c.head > 0:
		// Some releases of kine give no revision here. Starting from an earlier one loses nothing.
		src.cursor = c.head
	}
	if f.cursor != now && src.cursor > f.cursor { // it would miss the revisions between
		s.askFromCursor(src)
		return
	}
	if !f.opened {
		e.open(f, h, src.cursor)
	} else if e.progressCalls > 0 {
		s.askAgain() // for subscribers that had no source when progress was asked for
	}
	if s.role != catchUp && f.placement != refill {
		f.placement = current
	}
	if src.fromPresent || h.Revision > 0 { // or else only an event can show that it is synced
		src.advance(src.cursor)
	}
	s.progress.reached = min(s.progress.reached, src.cursor)
	if !src.synced {
		s.progress.need = due // nothing else shows that a quiet source has caught up
	}
	if f.cursor > s.head {
		s.unshare(src)
	}
}

// open tells the subscribers of f that the server has permitted it at the revision in h, and that its
// events follow cursor. That may be below the feed's: the subscribers have their own.
func (e *Engine) open(f *feed, h wire.Header, cursor int64) {
	f.opened, f.cursor = true, cursor
	if !f.isPrefix() {
		e.post(f, news{kind: opened, header: h})
	}
}

// RejectOversized ends with err the watches whose create in flight may have the given size, and reports
// whether there is such a create. Call it just before [Stream.Disconnect].
func (s *Stream) RejectOversized(size int, err error) (found bool) {
	for n := range s.inflight.Len() {
		c := s.inflight.At(n)
		if c.source == nil || size <= c.keyBytes || size > c.keyBytes+wire.CreateOverhead {
			continue
		}
		found = true
		if c.source.feed != nil && s.role != closed {
			s.engine.fail(c.source, Ending{Err: err}, everyone)
		}
	}
	return found
}

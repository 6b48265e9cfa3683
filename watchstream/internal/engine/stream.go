package engine

import (
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const probesPerNoisyProbe = 24

// Driver does one stream's I/O.
type Driver interface {
	// Wake says that [Stream.Take] has requests, or that [Stream.NeedsTick] holds.
	Wake()
	// Established says that a connection has answered its first probe.
	Established()
	// Stop says that the stream is over. cause is the error that ended its watches, or nil. From now
	// on, calls on the [Stream] do nothing.
	Stop(cause error)
}

// Stream is a set of feeds that share a gRPC stream, and move together to the next
// one when it breaks.
type Stream struct {
	// Link is the driver's to set.
	Link Link

	engine  *Engine
	driver  Driver
	attempt int
	watches int
	// leaving is set on a retired stream whose feeds are to be handed over.
	leaving bool
	// idleVisits counts the calls of Probe since it last had a watch.
	idleVisits int
	// failure is set once its watches are being ended, and stopped once it has none.
	failure error
	stopped bool

	queue  control.Queue[feed, *feed]
	unsent collection.Table[uint64, *feed] // by unsentKey
	conn   connection
	// delivering is the feed whose batch is being handed out, or nil.
	delivering *feed
}

// connection is the part of a stream's state that is valid only for one gRPC stream. The zero value is
// a connection on which nothing has been sent.
type connection struct {
	dialect wire.Dialect
	// head is the highest revision that the server has shown.
	head    int64
	usedIDs int64
	ids     idPolicy
	// noBarriers is set once the server has refused a barrier with a reason that we do not know.
	noBarriers bool
	// answers counts the responses that answered a create, and events those that had events.
	answers, events uint64
	// probeLogged is set if the server may have logged the last probe.
	probeLogged   bool
	skippedProbes int

	// wantAnswer asks for any create to be sent, for the sake of its answer. If no feed needs one, a
	// probe is sent.
	wantAnswer bool
	// wantProgress asks for a progress request to be sent.
	wantProgress bool
	// ticking is what NeedsTick last told the driver.
	ticking  bool
	inflight collection.FIFO[create] // in the order of their answers
	creating int                     // how many of them have a feed

	live      feedList
	feeds     int                             // the length of live
	byID      collection.Table[int64, *feed]  // live feeds, and gone ones until their cancel is answered
	primaries collection.Table[uint64, *feed] // by the hash of their spec
	// denied has the shared prefixes that the user may not read.
	denied []string
	// wanted has the shared prefixes that are to be created so that feeds that are already live can
	// board them.
	wanted    []wire.Spec
	fragments map[int64][]*mvccpb.Event // the unfinished response of a live feed
	progress  progress
	// refreshes counts the calls of Refresh since the last checkpoint, if checkpoints are on.
	refreshes int

	// heirs has the heir of each feed that is being handed over. bequests is how many more feeds are to
	// get one.
	heirs    collection.Table[*feed, *heir]
	bequests int
	// sweeps has the sweeps that may still be on the control queue. They are void once the connection
	// ends.
	sweeps []*feed
}

// Attempt returns how many streams in a row had their token refused before this
// one. The driver backs off by it.
func (s *Stream) Attempt() int { return s.attempt }

// Status fills in the engine's part of st.
func (s *Stream) Status(st *health.Status) {
	c := &s.conn
	st.Dialect, st.Head, st.History = c.dialect, c.head, s.engine.history
	st.Answers, st.Events = c.answers, c.events
	if c.dialect == wire.Etcd {
		st.Oldest = max(0, c.progress.oldest)
	}
	st.Waiting, st.Feeds = c.inflight.Len() > 0, c.byID.Len()
}

// Probe makes the server answer, which shows that the stream works and gives the store's revision. A
// server that logs a line for every probe is sent only one in probesPerNoisyProbe.
func (s *Stream) Probe() {
	c := &s.conn
	if s.watches == 0 {
		s.idleVisits++
		s.engine.flush()
	}
	if s.over() || c.inflight.Len() > 0 {
		return
	}
	if kine := c.dialect == wire.Foreign && s.engine.history.ClusterID == 0; kine || c.probeLogged {
		if c.skippedProbes++; c.skippedProbes%probesPerNoisyProbe != 0 {
			return
		}
	}
	c.wantAnswer = true
	s.wake()
}

// ReadableKey returns a key that the user may read, or "" if none is known.
func (s *Stream) ReadableKey() string { return s.engine.readableKey }

// DoubtReadableKey says that a read of [Stream.ReadableKey] was refused, and picks another feed's key.
// etcd ends no watch when a permission is revoked, so a live feed is no proof that its key is still
// readable.
func (s *Stream) DoubtReadableKey() {
	if f := s.conn.live.Rotate(); f != nil {
		s.engine.permitted(f.spec)
	}
}

func (e *Engine) permitted(spec wire.Spec) {
	e.readableKey = max(spec.Key, "\x00") // which is how etcd reads an empty key
}

// Disconnect says that the gRPC stream has ended, and that neither [Stream.Take] nor
// [Stream.Receive] will be called for it again. Every feed is queued to resume.
func (s *Stream) Disconnect() {
	e := s.engine
	if s.over() {
		return
	}
	why := displaced
	if s == e.live {
		why = resumed
	}
	s.conn.dialect = wire.Unknown // which keeps others from using the connection meanwhile
	s.disinheritAll()
	for f := s.conn.live.Front(); f != nil && !s.over(); f = s.conn.live.Front() {
		s.unlist(f)
		e.requeue(f, why)
		e.pace()
	}
	// A retired stream's feeds go elsewhere, as they must resume anyway.
	for !s.over() {
		f := s.takeFeed(s.retired())
		if f == nil {
			s.queue.DropCancels()
			s.dropSweeps()
			s.conn = connection{}
			break
		}
		e.requeue(f, watched)
		e.pace()
	}
	e.flush()
}

// takeFeed takes any one feed off the stream, without sending a request, and returns it in the state
// gone. The caller deals with its subscribers. It returns nil when none is left.
func (s *Stream) takeFeed(unsentToo bool) *feed {
	if f := s.conn.live.Front(); f != nil {
		s.unlist(f)
		return f
	}
	for s.conn.inflight.Len() > 0 {
		if f := s.takeCreate().feed; f != nil {
			if f.size == 0 {
				s.engine.config.Counters.CancelsCoalesced++
			}
			s.demote(f)
			return f
		}
	}
	if f := s.queue.NextCreate(); f != nil && unsentToo {
		s.dequeue(f)
		return f
	}
	return nil
}

// over reports whether the stream takes no more responses and sends no more requests.
func (s *Stream) over() bool { return s.stopped || s.failure != nil }

// flush stops the stream if it has no use left, and wakes its sender if it has work.
func (s *Stream) flush() {
	switch {
	case s.stopped:
	case s.watches == 0 && !s.wanted():
		s.stop()
	default:
		s.wake()
	}
}

func (s *Stream) wake() {
	if s.sendable() || (s.progressDue() && !s.conn.ticking) {
		s.driver.Wake()
	}
}

// stop ends the gRPC stream, which frees every watch on the server at once.
func (s *Stream) stop() {
	for f := range s.conn.live.All() { // shared prefixes that wait for their first rider
		s.unlist(f)
	}
	s.engine.config.Counters.CancelsCoalesced += uint64(s.conn.creating)
	s.conn.inflight, s.conn.creating = collection.FIFO[create]{}, 0
	s.queue.DropCancels()
	s.dropSweeps()
	s.stopped = true
	s.engine.forget(s)
	s.driver.Stop(s.failure)
}

package engine

import (
	"slices"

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
	// Stop says that the stream is over, with the error that ended its watches, if one did.
	// Calls on it do nothing from now on.
	Stop(cause error)
}

// Stream is a set of feeds that share a gRPC stream, and move together to the next
// one when it breaks.
type Stream struct {
	engine  *Engine
	driver  Driver
	attempt int
	watches int
	stopped bool
	failure error

	queue  control.Queue[feed, *feed]
	unsent collection.Table[uint64, *feed] // by unsentKey
	conn   connection
	batch  Batch // reused for each delivery
}

// connection is what a stream knows that holds only for one gRPC stream. The zero
// value is one on which nothing has been sent.
type connection struct {
	dialect wire.Dialect
	// head is the highest revision that the server has shown.
	head   int64
	lastID int64
	// answers counts the responses that answered a create.
	responses, answers uint64
	// probeLogged is set if the server may have logged the last probe.
	probeLogged   bool
	skippedProbes int

	// wantAnswer asks for a create to be sent: a probe, unless a feed's will do.
	wantAnswer bool
	// wantProgress asks for a progress request to be sent.
	wantProgress bool
	// ticking is what NeedsTick last told the driver.
	ticking  bool
	inflight collection.FIFO[create] // in the order of their answers

	live      feedList
	byID      collection.Table[int64, *feed]  // live feeds, and gone ones until their cancel is answered
	primaries collection.Table[uint64, *feed] // by the hash of their spec
	fragments map[int64][]*mvccpb.Event       // the unfinished response of a live feed
	progress  progress

	// heirs has those of the live feeds, and bequests is how many more feeds are to get one.
	heirs    collection.Table[*feed, *heir]
	bequests int
}

// Attempt returns how many streams in a row had their token refused before this
// one. The driver backs off by it.
func (s *Stream) Attempt() int { return s.attempt }

// Status fills in the engine's part of st.
func (s *Stream) Status(st *health.Status) {
	c := &s.conn
	st.Dialect, st.Head, st.History = c.dialect, c.head, s.engine.history
	st.Answers, st.Events = c.answers, c.responses-c.answers
	st.Waiting, st.Feeds = c.inflight.Len() > 0, c.byID.Len()
}

// Probe makes the server say something, with its revision. A server that writes a line to
// its log for every probe gets only one in probesPerNoisyProbe.
func (s *Stream) Probe() {
	c := &s.conn
	if s.stopped || c.inflight.Len() > 0 {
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

// DoubtReadableKey takes another feed's key for [Stream.ReadableKey], because a permission
// that was revoked ends no watch.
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
	if s.stopped {
		return
	}
	// A retired stream's feeds go to the current one, as they must resume anyway.
	retired := s != s.engine.current
	for f := s.takeFeed(retired); f != nil; f = s.takeFeed(retired) {
		s.engine.requeue(f)
	}
	s.queue.DropCancels()
	s.conn = connection{}
	s.engine.flush()
}

// RejectOversized ends with err the watches that are to blame for a message of the given
// size, and reports whether there are any. Call it just before [Stream.Disconnect].
//
// Those are the creates in flight that have that size, or failing that the refills:
// they alone get larger responses than they would from the stock client.
func (s *Stream) RejectOversized(size int, err error) bool {
	var blamed []*feed
	for c := range s.conn.inflight.All() {
		if f := c.feed; f != nil && f.spec.CouldHaveSize(size) {
			blamed = append(blamed, f)
		}
	}
	if len(blamed) == 0 {
		blamed = slices.DeleteFunc(slices.Collect(s.conn.live.All()), func(f *feed) bool { return !f.catchingUp() })
	}
	for _, f := range blamed {
		s.engine.endAll(f, Ending{Err: err})
	}
	return len(blamed) > 0
}

// Fail ends the stream's watches with err, about limit at a time, and reports whether
// any are left. Neither [Stream.Take] nor [Stream.Receive] may be called again.
func (s *Stream) Fail(err error, limit int) (more bool) {
	if s.stopped {
		return false
	}
	s.engine.retire(s)
	s.failure = err
	for goal := max(0, s.watches-limit); s.watches > goal; {
		s.engine.endAll(s.takeFeed(true), Ending{Err: err})
	}
	s.engine.flush()
	return !s.stopped
}

// takeFeed makes one of the stream's feeds gone, without a request, and returns it
// for its subscribers to be dealt with. It returns nil when there is none left.
func (s *Stream) takeFeed(unsentToo bool) *feed {
	if f := s.conn.live.Front(); f != nil {
		s.unlist(f)
		return f
	}
	for s.conn.inflight.Len() > 0 {
		if f := s.conn.inflight.Pop().feed; f != nil {
			if f.subscribers.Empty() {
				s.engine.config.Counters.CancelsCoalesced++
			}
			s.demote(f)
			f.state = gone
			return f
		}
	}
	if f := s.queue.NextCreate(); f != nil && unsentToo {
		s.dequeue(f)
		f.state = gone
		return f
	}
	return nil
}

// flush stops the stream if it has no use left, and wakes its sender if it has work.
func (s *Stream) flush() {
	// The current stream outlasts paused watches, to notice a rollback for them.
	guardsPaused := s == s.engine.current && !s.engine.pauses.parked.Empty()
	switch {
	case s.stopped:
	case s.watches == 0 && !guardsPaused:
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
	for s.takeFeed(false) != nil { //nolint:revive // taking them counts their cancels
	}
	s.queue.DropCancels()
	s.conn = connection{}
	s.stopped = true
	s.engine.forget(s)
	s.driver.Stop(s.failure)
}

package engine

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Driver does one stream's I/O.
type Driver interface {
	// Wake says that [Stream.Take] has requests.
	Wake()
	// TickIn asks for one call of [Stream.Tick] after d, in place of any that was asked for before.
	TickIn(d time.Duration)
	// Turn is [route.Seat.Turn].
	Turn(length time.Duration) time.Duration
	// Connected says that the server has answered the first probe. It returns that server's address.
	Connected() (addr string)
	// Stop says that the stream is closed. cause is the error that it failed with, or nil. From now on,
	// calls on the [Stream] do nothing.
	Stop(cause error)
}

// role is the state of a stream. An engine has at most one stream in each of the first three, and only
// those take new sources.
type role uint8

const (
	live    role = iota // it has the feeds that are up to date
	catchUp             // it has those that have history to fetch, until they are synced
	standby             // it has a second source for those on the live stream, on another member
	kept                // its token has expired. Its watchers go on without one, and stay.
	leaving             // its sources are being replaced, and it closes with the last
	closed
)

// Stream is one gRPC stream and the sources on it. Until it has connected, the driver may make any
// number of attempts at that gRPC stream.
type Stream struct {
	engine *Engine
	driver Driver
	role   role
	// failure is the error that it was closed with, or nil.
	failure error
	// tokenRefusals is how many streams in a row had their token refused before this one.
	tokenRefusals int
	// tokenRead is set once the server has answered a create for which it reads the token.
	tokenRead bool

	// connected is set once the server has answered the first probe. addr and server are zero until then.
	connected bool
	addr      string
	server    wire.Capabilities
	ids       idPolicy
	usedIDs   int64
	// head is the highest revision that the server has shown.
	head int64
	// answers counts the responses that answered a create, and events those that had events.
	answers, events uint64

	// These follow failover's advice. failing is stalled with a better member to go to.
	stalled, failing, spare bool

	queue    control.Queue[source, *source] // has the unsent sources
	sent     collection.WalkList[source, *source]
	inflight collection.FIFO[create] // in the order of their answers
	byID     collection.Table[int64, *source]
	// Of all its sources, watchers are watching and unsynced are not synced. watches counts the
	// subscribers of their feeds.
	sources, watchers, unsynced, watches int
	// unwantedCreates counts the creates in flight whose source has been dropped.
	unwantedCreates int
	fragments       map[int64][]*mvccpb.Event // by id, the unfinished response of a source
	// shared has the source that other feeds may join, by shareKey.
	shared collection.Table[uint64, *source]
	// deniedPrefixes has the shared prefixes that the user may not read.
	deniedPrefixes []string

	// wantsAnswer asks for any create to be sent, for the sake of its answer. If no source needs one, a
	// probe is sent.
	wantsAnswer bool
	progress    progress
	// unfinished counts the jobs and the news that the next response must wait for.
	unfinished int
	timers
}

func (e *Engine) start(r role, apartFrom Driver) *Stream {
	s := &Stream{engine: e, role: r, tokenRefusals: e.tokenRefusals, queue: control.New[source](&e.config.Counters.Counters)}
	e.streams = append(e.streams, s)
	e.config.Counters.Streams++
	s.driver = e.host.Start(s, apartFrom)
	return s
}

// startStandby opens a standby stream, if one is missing and there is a member for it.
func (e *Engine) startStandby() {
	if !e.config.Standby || e.standbyWait > 0 || !e.mayRenewToken() || e.streamIn(standby) != nil {
		return
	}
	if s := e.streamIn(live); s != nil && s.connected && s.spare && s.sources > 0 {
		e.start(standby, s.driver)
		s.review()
	}
}

// TokenRefusals returns how many streams in a row had their token refused before this one.
func (s *Stream) TokenRefusals() int { return s.tokenRefusals }

func (s *Stream) takesSources() bool { return s.role == live || s.role == catchUp || s.role == standby }

// free reports whether s could change between the roles live and catchUp without harm to any source.
func (s *Stream) free() bool { return s.sources == 0 || (s.role == live && s.sent.Empty()) }

// become changes the role of s. If it was the live stream, the standby takes its place.
func (s *Stream) become(r role) {
	was, next := s.role, s.engine.streamIn(standby)
	s.role = r
	switch {
	case was != live || next == nil:
	case next.connected:
		next.role = live
	default:
		next.close(nil)
	}
}

// Advise takes failover's view of the stream.
func (s *Stream) Advise(a route.Advice) {
	if s.role == closed {
		return
	}
	moves := a.Move && s.connected
	s.stalled, s.spare = a.Trouble != nil, a.Spare
	s.failing = s.stalled && (s.failing || moves)
	if moves {
		s.leave()
	}
	s.engine.finishCall()
}

// leave has every source of s replaced by one on another stream.
func (s *Stream) leave() {
	s.become(leaving)
	s.untilReview, s.reviewWait = 0, 0
	s.evictUnsent()
	s.review()
}

// review places every feed on s again, even one for which a second source has been refused.
func (s *Stream) review() {
	s.forEachSource(func(src *source) {
		src.feed.noSecondSource = false
		s.settle(src)
	}, nil)
}

// Disconnect says that the gRPC stream has ended, for a reason that passes. If the stream had
// connected, it closes, and its feeds get sources on another. If not, it is ready for another attempt.
func (s *Stream) Disconnect() {
	switch {
	case s.role == closed:
	case s.connected:
		s.close(nil)
	default:
		s.inflight = collection.FIFO[create]{}
	}
	s.engine.finishCall()
}

// Fail closes the stream, and ends with err the watches that have no working source on another.
func (s *Stream) Fail(err error) {
	if s.role == closed {
		return
	}
	e := s.engine
	e.failed = true
	if s.role == standby {
		e.standbyWait = standbyPause
	}
	if errors.Is(err, wire.ErrClusterChanged) { // as our proxy says
		e.loseHistory(err)
	} else {
		s.close(err)
	}
	e.finishCall()
}

// close ends the gRPC stream, which frees all its watchers on the server at once.
func (s *Stream) close(failure error) {
	e := s.engine
	s.failure = failure
	s.become(closed)
	e.streams = slices.DeleteFunc(e.streams, func(other *Stream) bool { return other == s })
	e.config.Counters.Streams--
	e.config.Counters.CancelsCoalesced += uint64(s.unwantedCreates)
	s.queue.DropCancels()
	s.driver.Stop(failure)
	s.forEachSource(s.giveUp, nil)
	s.evictUnsent()
}

// giveUp drops a source that s cannot serve. If a history is lost, Engine.place decides who ends.
func (s *Stream) giveUp(src *source) {
	if s.failure != nil && !errors.Is(s.failure, wire.ErrClusterChanged) {
		s.engine.fail(src, Ending{Err: s.failure}, everyone)
	} else {
		s.engine.replace(src)
	}
}

// tidy closes s if it has no use left, and otherwise has its driver do what is due.
func (s *Stream) tidy() {
	e := s.engine
	if !s.useful() {
		s.close(nil)
		return
	}
	if s.role == catchUp && s.sources > 0 && s.unsynced == 0 && e.streamIn(live) == nil {
		s.become(live)
		s.review()
	}
	s.askIfCaughtUp()
	if s.sendable() {
		s.driver.Wake()
	}
	if s.progressDue() && !s.ticksQuickly {
		s.scheduleTick()
	}
}

func (s *Stream) useful() bool {
	e := s.engine
	switch {
	case e.watches == 0:
		return false
	case s.role == standby:
		return s.connected || e.streamIn(live).spare
	case s.sources > 0:
		return true
	case e.pauses.count > 0 && s == cmp.Or(e.streamIn(live), e.streamIn(catchUp)):
		return true // to notice a rollback
	default:
		return s.takesSources() && s.connected && s.idleFor < linger
	}
}

// Report fills in the engine's part of st.
func (s *Stream) Report(st *route.Status) {
	st.Connected, st.Server, st.Head = s.connected, s.server, s.head
	st.Answers, st.Events, st.Waiting = s.answers, s.events, s.inflight.Len() > 0
	st.History, st.Standby = s.engine.timeline.History, s.engine.config.Standby
}

package health

import (
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// visitsPerPeriod is how many streams a client probes or refreshes in one period. With more
	// streams than this, each has its turn less often.
	visitsPerPeriod = 15
	// feedsPerRefresh is how many watchers on a stream add one more period between its refreshes.
	// To answer a refresh, the server walks every watcher under its store's lock.
	feedsPerRefresh = 100_000
)

// Status is what health needs to know of a stream.
type Status struct {
	// Session numbers the stream's gRPC streams, from 1. The other fields describe the present one.
	Session uint64
	// Member is "" until it is known which member the session is on. Dialect is Unknown until the
	// session is Open and the server has answered. Handshake is how long that answer took.
	Member    ID
	Open      bool
	Dialect   wire.Dialect
	Handshake time.Duration
	// Head is the highest revision that it has shown.
	Head int64
	// Oldest is a revision that all of its cursors have reached, or 0 if they are not refreshed.
	Oldest int64
	// Answers counts the answers to its creates, and Events the responses with events.
	Answers, Events uint64
	// Waiting is set while a create has yet to be answered.
	Waiting bool
	Feeds   int
	History History
	// RequiresLeader is set if its callers expect it to end when its member has no leader.
	RequiresLeader bool
}

// Stream is health's record of a stream. The caller allocates it, and keeps Status current.
type Stream struct {
	collection.Links[Stream]
	Status

	before Status // at the previous step
	member *member
	// down is how long it has been without a session that answers.
	down time.Duration
	// waited is how long it has waited for the server. retries counts the sessions in a row that
	// were given up because they waited too long.
	waited  time.Duration
	retries int
	// owed is the highest revision that its engine had seen before the present session.
	owed     int64
	reported Symptom
	// leaving and handingOver are the sessions that last got those orders, so that none gets one
	// twice.
	leaving, handingOver uint64
	visited, refreshed   time.Duration
	audited              History // as it was when the latest audit began
}

// Action is what a stream is told to do.
type Action uint8

const (
	// Probe asks for a request that the server must answer, to show that the stream works.
	Probe Action = iota
	// Refresh asks for idle cursors to be brought up to date. It serves as a probe too.
	Refresh
	// Report says that the stream is stalled or, with the symptom None, that it works again.
	Report
	// Move asks the stream to end its session, and to open another where the [Route] says.
	Move
	// HandOver asks the stream to pass its watches to a new one, each as soon as it has caught up
	// there.
	HandOver
	// End asks the stream to end, with the order's Err, the watches that belong to the order's
	// History.
	End
)

// Order tells one stream what to do. A [Move] applies only while the stream is in the given
// Session.
type Order struct {
	Stream  *Stream
	Action  Action
	Session uint64
	Symptom Symptom
	History History
	Err     error
}

// Add starts to track s.
func (h *Health) Add(s *Stream) {
	s.visited, s.refreshed = h.now, h.now
	h.streams.Push(s)
}

// Remove undoes Add.
func (h *Health) Remove(s *Stream) { h.streams.Remove(s) }

func (h *Health) order(s *Stream, a Action, symptom Symptom) {
	h.plan.Orders = append(h.plan.Orders, Order{Stream: s, Action: a, Session: s.Session, Symptom: symptom})
}

func (h *Health) lookAfterStreams(elapsed time.Duration) {
	for s := range h.streams.All() {
		h.keepTime(s, elapsed)
		if s.leaving == s.Session {
			continue
		}
		// A connection that takes no new calls may still serve its streams. Hand their watches
		// over, since that cannot hit a compaction and a resume can.
		if m := s.member; m != nil && m.standing == gone && h.now-m.since >= h.Timeout/4 && h.replaced() && s.handingOver != s.Session {
			s.handingOver = s.Session
			h.order(s, HandOver, None)
		}
		if why := h.reasonToLeave(s); why != None {
			s.leaving = s.Session
			h.order(s, Move, why)
		} else if symptom := h.stall(s); symptom != s.reported {
			s.reported = symptom
			h.order(s, Report, symptom)
		}
	}
}

// keepTime counts how long s has been down, and how long it has waited.
func (h *Health) keepTime(s *Stream, elapsed time.Duration) {
	m, before := s.member, s.before
	s.before = s.Status
	if s.down += elapsed; s.Dialect != wire.Unknown {
		s.down = 0
	}
	if s.Session != before.Session || s.Open != before.Open || s.Dialect != before.Dialect {
		s.waited, s.owed = 0, s.History.Revision
		if s.Dialect != wire.Unknown {
			s.reported = None
		}
		return
	}
	answered := s.Answers != before.Answers
	switch waiting := !s.Open || (s.Waiting && !answered) || h.lagsUnseen(s); {
	case !waiting:
		s.waited = 0
		if answered {
			s.retries = 0
		}
	case m != nil && m.symptom == Silent && h.Reach != Blind: // the member's verdict decides
	case m != nil && h.busy(m), m == nil && h.Reach != Blind && h.find(h.isPrompt) == nil:
		// gRPC delivers no part of a message before its last byte, so a huge response on a slow
		// link looks like a stuck stream. Such a response slows the checks too, so while they are
		// slow the wait counts for less.
		s.waited += elapsed / 8
	default:
		s.waited += elapsed
	}
}

func (h *Health) slowToOpen(s *Stream) bool { return s.Member == "" && s.down > h.Tick() }

func (h *Health) isPrompt(m *member) bool {
	return m.standing == trusted && m.roundTrip > 0 && !h.busy(m)
}

// lagsUnseen reports whether s is on a member that has not reached a revision that s saw earlier,
// in a client that has no checks to find out why.
func (h *Health) lagsUnseen(s *Stream) bool {
	return h.Reach == Blind && s.Dialect >= wire.OldEtcd && s.Head < s.owed
}

// reasonToLeave returns None unless s is to give up its session now.
func (h *Health) reasonToLeave(s *Stream) Symptom {
	m, patience := s.member, doubled(4*h.Timeout, s.retries)
	if !s.Open {
		patience *= 4 // it may be logging in, and etcd pays for a login even if we give up
	}
	switch {
	case s.waited >= patience:
		s.retries++
		if h.lagsUnseen(s) {
			return Behind
		}
		return Unanswered
	case s.Member == "":
		if h.home != nil && h.Reach == Streams && h.slowToOpen(s) && h.ownConnectionUnsafe() {
			return Unconnected
		}
	case m == nil:
		return Removed
	case m.standing == gone:
		// Only current etcd lets us refresh cursors. Elsewhere a resume may hit a compaction, so
		// the stream moves only if that lets us close a spare of ours.
		if h.now-m.since >= 2*h.Timeout && h.replaced() && (s.Dialect == wire.Etcd || (h.Reach == Streams && m.Endpoint != "")) {
			return Removed
		}
	case m.standing == shunned && s.minds(m) && h.home != nil && h.vouches(h.home, m) && h.mayResume(s, m):
		return m.symptom
	}
	return None
}

// replaced reports whether a stream on a connection that is gone has anywhere to go.
func (h *Health) replaced() bool {
	return h.find(func(m *member) bool { return m.standing == trusted && m.local.answered > 0 }) != nil
}

// minds reports whether m's symptom is a reason for s to leave. A stream that requires a leader
// stays on a member without one, because its callers expect the error.
func (s *Stream) minds(m *member) bool {
	return m.symptom != None && (m.symptom != Leaderless || !s.RequiresLeader)
}

// stall returns what is wrong with a stream that has nowhere to go, or None.
func (h *Health) stall(s *Stream) Symptom {
	switch m := s.member; {
	case s.down >= 3*h.Timeout:
		return Unconnected
	case m != nil && s.minds(m) && h.persists(m):
		return m.symptom
	case s.retries > 0 && h.lagsUnseen(s):
		return Behind
	default:
		return None
	}
}

// visit probes or refreshes the streams whose turn has come, at most visitsPerPeriod in a period.
func (h *Health) visit() {
	period := h.Timeout * 5 / 2
	if h.Refresh > 0 && (period == 0 || h.Refresh < period) {
		period = h.Refresh
	}
	h.nextVisit = max(h.nextVisit, h.now-h.Tick())
	for s := h.streams.Front(); s != nil && period > 0 && h.now >= max(h.nextVisit, s.visited+period); s = h.streams.Front() {
		h.streams.Rotate()
		s.visited, h.nextVisit = h.now, h.nextVisit+period/visitsPerPeriod
		if s.Dialect != wire.Unknown && (s.member == nil || s.member.symptom != Silent || h.Reach == Blind) {
			h.visitStream(s)
		}
	}
}

func (h *Health) visitStream(s *Stream) {
	switch {
	case h.Refresh > 0 && h.now-s.refreshed >= h.Refresh*time.Duration(1+s.Feeds/feedsPerRefresh):
		s.refreshed = h.now
		h.order(s, Refresh, None)
	case h.Timeout > 0:
		h.order(s, Probe, None)
	}
	if m := s.member; m != nil && h.home != nil && h.home.ID == h.spreadTo && m != h.home && m.standing == trusted {
		h.order(s, HandOver, None)
	}
}

package health

import (
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/route"
)

// Stream is health's record of a watch stream. The caller allocates it, keeps its Status and its
// Attempt current, and reads its Advice after each step.
type Stream struct {
	route.Status
	Attempt
	Advice route.Advice

	// seen and seenAttempt are as of the previous step.
	seen        route.Status
	seenAttempt Attempt
	// down is how long it has not been connected, waited how long the server has owed it an answer, and
	// adrift how long it has been on a connection that is not a member's.
	down, waited, adrift time.Duration
	// timeouts counts the attempts that were given up because they waited too long.
	timeouts int
}

// Attempt is a stream's latest attempt at a gRPC stream.
type Attempt struct {
	Number int
	// Member is 0 until one is chosen, and if the stream is on a connection that cannot be checked.
	Member ID
	// Open is set once it has a gRPC stream.
	Open bool
	// Revision is the highest that the stream's watches had seen before.
	Revision int64
}

// count adds what s has shown to what is known of its member.
func (h *Health) count(m *member, s *Stream) {
	m.streams++
	if s.Answers != s.seen.Answers || s.Events != s.seen.Events {
		m.heard = h.now
	}
	if s.Server.TrueRevisions && s.Head != s.seen.Head && m.revision > 0 {
		m.revision = max(m.revision, s.Head)
	}
}

func (h *Health) advise(s *Stream, elapsed time.Duration) {
	m := h.member(s.Member)
	h.keepTime(s, m, elapsed)
	symptom, move := h.judge(s, m)
	s.Advice = route.Advice{Attempt: s.Number, Move: move, Spare: s.Standby && m != nil && h.standbyFor(m) != nil}
	if symptom != None {
		s.Advice.Trouble = Trouble(symptom)
	}
}

func (h *Health) keepTime(s *Stream, m *member, elapsed time.Duration) {
	s.down += elapsed
	if s.Connected {
		s.down = 0
	}
	s.adrift += elapsed
	if m != nil || !s.Connected {
		s.adrift = 0
	}
	if s.Number != s.seenAttempt.Number && s.overdue(h.timeout) {
		s.timeouts++
	}
	waiting := !s.Connected || (s.Waiting && s.Answers == s.seen.Answers) || (m == nil && s.behind())
	switch {
	case !waiting || s.Attempt != s.seenAttempt || s.Connected != s.seen.Connected:
		s.waited = 0
	case m != nil && m.symptom == Silent: // the member's symptom decides
	case m != nil && h.busy(m):
		// gRPC delivers no part of a message before its last byte, so a huge response on a slow link looks
		// like a stuck stream. It slows the probes too, so while they are slow the wait counts for less.
		s.waited += elapsed / 8
	default:
		s.waited += elapsed
	}
	s.seen, s.seenAttempt = s.Status, s.Attempt
	if m != nil && s.waited >= h.timeout/4 && h.now-m.probe.sent >= h.period() {
		h.check(m, Probe) // traffic shows that the member is alive, but not whether it is busy
	}
}

// busy reports whether m answers more slowly than it can, because its link is full or it is short of CPU.
func (h *Health) busy(m *member) bool {
	took := m.probe.took
	if m.probe.waiting() {
		took = max(took, h.now-m.probe.since)
	}
	return took > m.fastest+m.fastest/4+5*time.Millisecond || took > h.timeout/4
}

// behind reports whether the server has yet to reach a revision that the stream's watches saw elsewhere.
func (s *Stream) behind() bool { return s.Server.TrueRevisions && s.Head < s.Revision }

// overdue reports whether the attempt, as last seen, has waited too long for the server.
func (s *Stream) overdue(timeout time.Duration) bool {
	limit := 4 * timeout << min(s.timeouts, 5)
	if !s.seenAttempt.Open {
		limit *= 4 // it may be logging in, and etcd pays for a login even if we give up
	}
	return s.waited >= limit
}

// judge returns what is wrong with s, whose member m may be nil, and whether a new stream would do better.
func (h *Health) judge(s *Stream, m *member) (symptom Symptom, move bool) {
	switch {
	// The callers of a stream that requires a leader expect etcd's error.
	case m != nil && h.lasting(m) && (m.symptom != Leaderless || !s.RequiresLeader):
		return m.symptom, h.outdone(m)
	case s.overdue(h.timeout) && s.Connected && m == nil && s.behind():
		return Behind, true
	case s.overdue(h.timeout):
		return Unanswered, true
	case s.down >= 3*h.timeout:
		return Unconnected, false
	case m == nil:
		// A stream whose connection has broken finds that out by itself, given a moment.
		return None, s.adrift >= h.timeout/4 && h.home != nil && h.home.well()
	default:
		return None, s.Connected && !s.Standby && h.spreadTo != nil && h.spreadTo != m
	}
}

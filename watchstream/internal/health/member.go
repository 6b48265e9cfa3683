package health

import (
	"math"
	"slices"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// ID names one connection. A connection that breaks and is made again has a new ID.
type ID string

// Conn describes a connection that is up.
type Conn struct {
	ID ID
	// Endpoint is "" if a stream cannot be directed to this connection.
	Endpoint string
	// Addr is the address at its far end, where known.
	Addr string
}

// Symptom is what seems to be wrong with a member or a stream.
type Symptom uint8

// The symptoms of members, and then those of streams.
const (
	None Symptom = iota
	Behind
	Leaderless
	Learner
	Silent

	Unconnected
	Unanswered
	Removed
)

// String completes a sentence that begins "the stream".
func (s Symptom) String() string {
	return [...]string{
		None:        "is healthy",
		Behind:      "is on a member that stays behind the cluster",
		Leaderless:  "is on a member that has no contact with a leader",
		Learner:     "is on a learner",
		Silent:      "has stopped answering",
		Unconnected: "cannot connect",
		Unanswered:  "gets no answer to its requests",
		Removed:     "is on a connection that the client no longer uses",
	}[s]
}

// standing is the verdict on a member. As the evidence grows, it goes from trusted to shunned.
type standing uint8

const (
	trusted standing = iota // it has no symptom
	suspect                 // it has a symptom, but no other member has proved better
	accused                 // another member has proved better, and this one gets a last check
	shunned
	gone // its connection takes no new calls, and it is kept only while it has streams
)

// member is whatever answers on one connection: an etcd member, or a proxy.
type member struct {
	Conn
	standing standing
	symptom  Symptom
	// since is when its standing last changed. ailing is when its symptom began.
	since, ailing time.Duration

	// local and quorum are its two kinds of check. Each has at most one in flight.
	local, quorum exchange
	latest        Answer
	// roundTrip is how long the latest local check took. fastest is the shortest round trip seen.
	roundTrip, fastest time.Duration
	// delay is how much longer than fastest the quicker of its last two local checks took.
	delay time.Duration
	// recovered is when it last lost a symptom, or 0.
	recovered time.Duration
	// owed is the revision that the latest answer should have reached, because another member had
	// it a round earlier. due is the revision that the next answer should reach.
	owed, due int64
	// audited is set once a quorum read through it has been compared with what the streams have
	// seen.
	audited bool
	// misses counts the checks in a row that could not find its connection.
	misses int
	// refusesToken is set from a refused check until the next login.
	refusesToken bool
	// proxy is set once a stream has found that it is not etcd itself.
	proxy bool
	// newcomer is set when it arrives or recovers, until spread has considered making it home.
	newcomer bool

	// prospect is reset when its symptom changes.
	prospect prospect

	// The rest sums up the streams on this member. census works it out anew at every step.
	streams, requireLeader int
	waiting                bool // one of them has waited for a whole timeout
	head                   int64
	oldest                 int64
	lastEvent              time.Duration
}

// Connected records that a connection is up, and reports whether it is a new one.
func (h *Health) Connected(c Conn) (isNew bool) {
	switch m := h.member(c.ID); {
	case h.Timeout == 0:
	case m == nil:
		m = &member{Conn: c, since: h.now}
		h.members = append(h.members, m)
		h.welcome(m)
		return true
	case m.standing == gone:
		m.misses = 0
		h.stand(m, trusted)
	}
	return false
}

// Lost records that a connection takes no new calls. Its streams may still work.
func (h *Health) Lost(id ID) {
	if m := h.member(id); m != nil && m.standing != gone {
		m.symptom = None
		h.stand(m, gone)
	}
}

// connections returns how many connections take calls.
func (h *Health) connections() (n int) {
	for _, m := range h.members {
		if m.standing != gone {
			n++
		}
	}
	return n
}

// LoggedIn records that the client has a new token.
func (h *Health) LoggedIn() {
	h.lastLogin = h.now
	h.tryTokenAgain()
}

func (h *Health) tryTokenAgain() {
	for _, m := range h.members {
		m.refusesToken = false
	}
}

func (h *Health) stand(m *member, s standing) { m.standing, m.since = s, h.now }

// census sums up, for each member, the status of the streams that are on it.
func (h *Health) census() {
	h.longestDown, h.opening = 0, false
	for _, m := range h.members {
		m.streams, m.requireLeader, m.waiting, m.head, m.oldest = 0, 0, false, 0, math.MaxInt64
		if h.Reach == Streams && m.Endpoint != "" && !slices.Contains(h.endpoints, m.Endpoint) {
			h.Lost(m.ID)
		}
	}
	for s := range h.streams.All() {
		h.longestDown, h.opening = max(h.longestDown, s.down), h.opening || h.slowToOpen(s)
		m := h.member(s.Member)
		if s.member = m; m == nil {
			continue
		}
		m.streams++
		if s.RequiresLeader {
			m.requireLeader++
		}
		m.waiting = m.waiting || s.waited >= h.Timeout
		m.proxy = m.proxy || s.Dialect == wire.Foreign
		if s.Dialect >= wire.OldEtcd {
			m.head = max(m.head, s.Head)
		}
		if s.Oldest > 0 {
			m.oldest = min(m.oldest, s.Oldest)
		}
		if s.Events != s.before.Events {
			m.lastEvent = h.now
		}
		if s.Handshake > 0 && (m.fastest == 0 || s.Handshake < m.fastest) {
			m.fastest = s.Handshake
		}
	}
}

// hasRevision reports whether m's local checks can ask for its revision.
func (m *member) hasRevision() bool { return !m.proxy && !m.refusesToken }

func (m *member) revision() int64 { return max(m.latest.Revision, m.head) }

// busy reports whether m answers more slowly than it can, because its link is full or it is short
// of CPU. A member that has been busy from the start has no fast round trip to compare with, so any
// round trip above a quarter of the timeout counts too.
func (h *Health) busy(m *member) bool {
	return m.roundTrip > m.fastest+m.fastest/4+5*time.Millisecond || m.roundTrip > h.Timeout/4
}

// limit is how long m may take to answer a check. It grows with the round trip. It doubles when one
// member after another is shunned, because moving is then unlikely to help.
func (h *Health) limit(m *member) time.Duration {
	return doubled(h.Timeout, h.shunnings-2) + 3*max(m.roundTrip, m.fastest)
}

// diagnose returns m's symptom. The cases are in order of priority.
func (h *Health) diagnose(m *member) Symptom {
	switch {
	case m.local.unanswered && h.now-max(m.local.waitingSince, m.lastEvent) >= h.limit(m):
		return Silent
	case m.latest.Outcome == NoLeader:
		return Leaderless
	case m.latest.Outcome == IsLearner:
		return Learner
	case m.quorum.unanswered && h.now-m.quorum.waitingSince >= h.limit(m):
		return Behind // a quorum read waits for the member to catch up
	case m.latest.Revision > 0 && m.hasRevision() && m.revision() < m.owed:
		return Behind
	default:
		return None
	}
}

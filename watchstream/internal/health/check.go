package health

import "time"

// Kind is a kind of check.
type Kind uint8

const (
	// Local asks a member for its revision, and whether it has a leader.
	Local Kind = iota
	// Ping is a local check that needs no token, and gives no revision.
	Ping
	// Quorum is a linearizable read.
	Quorum
	// Past is a local read at an earlier revision.
	Past
)

// Check is one small request to one member. The caller must call [Health.Answer] once for each.
type Check struct {
	Member ID
	Kind   Kind
	// Limit is when to give up.
	Limit time.Duration
	// Stream, if set, supplies the key to read, so that the user has permission for it.
	Stream *Stream
	// Revision is for Past.
	Revision int64
	// About, if set, is a silent member. The answer then only decides whether that member's streams
	// may leave it, and does not count towards any member's health.
	About ID
}

// Outcome is what came of a check.
type Outcome uint8

const (
	// Failed is a check that ran into its limit, or an error that says nothing of the member.
	Failed Outcome = iota
	// Missed is a check that was not sent, because the balancer did not offer the connection.
	Missed
	// Answered is a check that was served.
	Answered
	// Refused is a check that a member with a leader would not serve.
	Refused
	// NoLeader is the answer of a member that has none.
	NoLeader
	// IsLearner is the answer of a learner.
	IsLearner
	// Compacted is the answer to a read of a revision that is gone.
	Compacted
)

// Answer is the result of a check.
type Answer struct {
	Outcome Outcome
	// ClusterID and Revision are 0 unless the member gave them.
	ClusterID uint64
	Revision  int64
	Took      time.Duration
}

// maxMisses is how many checks in a row may fail to find a connection that has streams before it
// counts as lost. Other calls take turns on the same balancer, so a miss can be mere chance.
const maxMisses = 8

// exchange is the state of one kind of check on one member.
type exchange struct {
	inFlight bool
	asked    time.Duration // when the latest check was sent, or 0
	// unanswered is set when a check is sent, and cleared when that check or a later one is
	// answered. waitingSince is when it was set.
	unanswered   bool
	waitingSince time.Duration
	failures     int // in a row
	// answered is when the latest answered check was sent, or 0. took is its round trip.
	answered, took time.Duration
}

func (x *exchange) answeredSince(t time.Duration) bool { return x.answered > 0 && x.answered >= t }

func (m *member) exchange(k Kind) *exchange {
	if k == Quorum {
		return &m.quorum
	}
	return &m.local
}

// Answer takes the result of a check.
func (h *Health) Answer(c Check, a Answer) {
	if c.About != "" {
		h.heardAbout(c, a)
		return
	}
	if c.Stream != nil {
		h.audited(c, a)
	}
	m := h.member(c.Member)
	if m == nil {
		return
	}
	x := m.exchange(c.Kind)
	x.inFlight = false
	switch a.Outcome {
	case Failed:
		x.failures++
		return
	case Missed:
		*x = exchange{answered: x.answered, took: x.took}
		if m.misses++; m.streams == 0 || m.misses >= maxMisses {
			h.Lost(m.ID)
		}
		return
	default:
	}
	m.misses, x.unanswered, x.failures = 0, false, 0
	if c.Kind == Quorum {
		if a.Outcome == Answered || a.Outcome == Refused {
			x.answered, x.took, m.owed, m.due = x.asked, a.Took, 0, 0
		}
		if a.Outcome != NoLeader {
			return
		}
	} else {
		m.delay = max(0, min(a.Took, m.roundTrip)-m.fastest)
		x.answered, x.took, m.roundTrip, m.owed = x.asked, a.Took, a.Took, m.due
		if m.fastest == 0 || a.Took < m.fastest {
			m.fastest = a.Took
		}
	}
	// A new token may be refused only because the member has yet to apply the login.
	if c.Kind == Local && a.Outcome == Refused && x.asked >= h.lastLogin+h.Timeout/2 {
		m.refusesToken = true
	}
	if a.ClusterID == 0 {
		a.ClusterID = m.latest.ClusterID
	}
	m.latest = a
}

// check plans a check of m, and reports whether it did. It does not while one of the same kind is
// in flight, so a slow member gets fewer checks.
func (h *Health) check(m *member, k Kind, s *Stream) bool {
	x := m.exchange(k)
	if x.inFlight || m.standing == gone || h.now == 0 {
		return false
	}
	if !x.unanswered {
		x.unanswered, x.waitingSince = true, h.now
	}
	x.inFlight, x.asked = true, h.now
	if k == Local && !m.hasRevision() {
		k = Ping
	}
	h.plan.Checks = append(h.plan.Checks, Check{Member: m.ID, Kind: k, Limit: doubled(4*h.limit(m), x.failures), Stream: s})
	return true
}

// ask plans all the checks that are due.
func (h *Health) ask() {
	if h.roundIsDue() {
		h.round()
	}
	if h.Reach == Blind {
		return
	}
	for _, m := range h.members {
		switch {
		case m.local.asked == 0 && (!h.starting() || h.Reach == AllCalls):
			h.check(m, Local, nil) // a new connection
		case m.standing == accused && m.symptom == Silent && m.local.asked < m.since,
			m.standing == accused && m.symptom != Silent && h.now >= m.since+h.grace() && m.local.asked < m.since+h.grace():
			h.check(m, Local, nil) // its last chance
		}
		if m.standing == suspect || m.standing == accused || h.holdsUp(m) {
			h.seekProof(m)
		}
	}
	h.startAudit()
}

// round checks every member. Every member is a little behind the leader at any moment, so a member
// is only expected to have a revision that another had most of a timeout ago.
func (h *Health) round() {
	for _, m := range h.members {
		if (h.Reach == Blind && !m.waiting && !m.local.unanswered) || !h.check(m, Local, nil) {
			continue
		}
		m.due = 0
		for _, r := range h.members {
			if r != m && r.standing == trusted && r.sameCluster(m) && h.now-r.local.answered >= h.Timeout*3/4 {
				m.due = max(m.due, r.latest.Revision)
			}
		}
		if m.quorum.unanswered { // it failed, and nothing else would ask again
			h.check(m, Quorum, nil)
		}
	}
	h.plan.Explore = h.now <= h.Timeout/2 || h.find(h.isOwn) == nil
	h.lastRound = h.now
}

// roundIsDue goes by the latest answers, so checks become rare as soon as an overload shows, and
// frequent as soon as it is over.
func (h *Health) roundIsDue() bool {
	if h.lastRound == 0 {
		return !h.starting() // so that a short watch costs no check
	}
	return h.now >= h.lastRound+h.period()
}

// period is the time between rounds. It stretches when even the best member is slow.
func (h *Health) period() time.Duration {
	period := h.Timeout
	if h.connections() <= 3 {
		period -= h.Timeout / 8
	}
	delay := time.Duration(-1)
	for _, m := range h.members {
		if m.standing != gone && m.roundTrip > 0 && (delay < 0 || m.delay < delay) {
			delay = m.delay
		}
	}
	if delay >= h.Timeout/8 {
		period += min(8*delay, 4*h.Timeout)
	}
	return period
}

// seekProof checks the members that look better than m, so that they can prove it.
func (h *Health) seekProof(m *member) {
	for _, r := range h.members {
		x := r.exchange(m.proof())
		if r.betterThan(m) && h.settled(r) && !h.vouches(r, m) && (x.asked == 0 || x.asked < h.inquiry || h.now-x.asked >= h.period()) {
			h.check(r, m.proof(), nil)
		}
	}
}

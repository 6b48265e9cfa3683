package health

import "time"

// Kind is a kind of check.
type Kind uint8

const (
	// Probe is answered by the member alone, and needs no token. It is refused if the member has
	// been without a leader for a while. On etcd itself it shows the cluster and the revision.
	Probe Kind = iota
	// Quorum is a linearizable read. It waits until the member has reached its leader and caught up.
	Quorum
)

// Check is one small request to one member.
type Check struct {
	Member ID
	Kind   Kind
}

// Answer is the result of a check.
type Answer struct {
	// Failed is set for an error that says nothing of the member.
	Failed bool
	// Refusal is Leaderless, Learner or None.
	Refusal Symptom
	// These are 0 unless the member gave them.
	ClusterID, MemberID, Term uint64
	Revision                  int64
	Took                      time.Duration
}

// exchange is the state of one kind of check on one member. At most one is in flight, so a slow
// member gets fewer checks.
type exchange struct {
	inFlight bool
	// sent is when the latest check was sent. since is when the first of those that have had no answer
	// was sent, or 0.
	sent, since time.Duration
	// answered is when the latest check that passed was sent, or 0. took is its round trip.
	answered, took time.Duration
}

func (x *exchange) waiting() bool { return x.since > 0 }

func (m *member) exchange(k Kind) *exchange {
	if k == Quorum {
		return &m.quorum
	}
	return &m.probe
}

// Answer takes the result of a check.
func (h *Health) Answer(c Check, a Answer) {
	m := h.member(c.Member)
	if m == nil {
		return
	}
	x := m.exchange(c.Kind)
	x.inFlight = false
	if a.Failed {
		return
	}
	x.since, m.heard = 0, h.now
	switch {
	case a.Refusal != None:
		m.refusal, m.refused = a.Refusal, x.sent
	case c.Kind == Quorum:
		m.refusal = None
	case m.refusal != None: // a probe can pass for some seconds after the leader is lost
		m.doubted = h.now
	}
	switch {
	case c.Kind == Probe && !m.checked():
		m.roundTrip, m.fastest = a.Took, a.Took
	case c.Kind == Probe:
		m.roundTrip, m.fastest = min(a.Took, x.took), min(a.Took, m.fastest)
	case a.Refusal != None:
		return
	default:
		m.owed = 0 // it has caught up, whatever revision it shows
	}
	x.answered, x.took = x.sent, a.Took
	if a.ClusterID != 0 {
		m.clusterID, m.memberID, m.term = a.ClusterID, a.MemberID, max(m.term, a.Term)
	}
	if c.Kind == Probe && a.Refusal == None {
		m.revision = a.Revision
	}
}

// check plans a check of m, unless one of the same kind is in flight or has only just failed.
func (h *Health) check(m *member, k Kind) {
	x := m.exchange(k)
	if x.inFlight || (x.waiting() && h.now-x.sent < h.period()/2) {
		return
	}
	if !x.waiting() {
		x.since = h.now
	}
	x.inFlight, x.sent = true, h.now
	h.plan.Checks = append(h.plan.Checks, Check{Member: m.ID, Kind: k})
}

// period is the time between routine checks. It stretches when even the best member is slow.
func (h *Health) period() time.Duration {
	delay := time.Duration(-1)
	for _, m := range h.members {
		if m.checked() && (delay < 0 || m.roundTrip-m.fastest < delay) {
			delay = m.roundTrip - m.fastest
		}
	}
	if delay < h.Tick() {
		delay = 0
	}
	return 10*h.Tick() + min(8*delay, 4*h.timeout)
}

func (h *Health) planChecks() {
	period := h.period()
	for _, m := range h.members {
		h.compareRevision(m)
		h.compareTerm(m)
		if !m.checked() || m.probe.waiting() || (m.streams > 0 && h.now-max(m.heard, m.probe.sent) >= period) {
			h.check(m, Probe)
		}
		if h.needsQuorumCheck(m) {
			h.check(m, Quorum)
		}
		if m.symptom != None && (m.doubted >= m.since || (m.streams > 0 && (m.refusal != None || h.now-m.since >= h.timeout/2))) {
			h.seekProof(m, period)
		}
	}
	// A quorum check that waits shows a lag only once a probe that is no older has come through.
	for _, m := range h.members {
		if m.quorum.inFlight && m.probe.sent < m.quorum.sent {
			h.check(m, Probe)
		}
	}
	h.takeTurn(period)
}

// takeTurn checks one of the members without streams in each period, however many there are.
func (h *Health) takeTurn(period time.Duration) {
	if h.now-h.lastTurn < period {
		return
	}
	var next *member
	for _, m := range h.members {
		if m.streams == 0 && !m.probe.inFlight && (next == nil || m.probe.sent < next.probe.sent) {
			next = m
		}
	}
	if next != nil {
		h.lastTurn = h.now - h.now%h.Tick()
		h.check(next, Probe)
	}
}

// compareRevision doubts m if it lacks a revision that another member showed a while ago.
func (h *Health) compareRevision(m *member) {
	switch {
	case m.revision == 0:
	case m.revision >= m.owed:
		for _, r := range h.members {
			if r.clusterID == m.clusterID && r.revision > max(m.owed, m.revision) {
				m.owed, m.owedSince = r.revision, h.now
			}
		}
	case m.probe.answered >= m.owedSince+h.patience(m.roundTrip):
		if m.symptom == None {
			m.doubted = h.now
		}
	case m.streams > 0 && h.now-m.owedSince >= h.timeout*3/4+3*m.roundTrip:
		h.check(m, Probe)
	}
}

// compareTerm doubts a member with streams, once, if another has seen an election since it last answered.
func (h *Health) compareTerm(m *member) {
	for _, r := range h.members {
		if m.streams > 0 && m.term > 0 && r.clusterID == m.clusterID && r.term > m.term {
			m.term, m.doubted = r.term, h.now
		}
	}
}

// needsQuorumCheck reports whether m has been doubted since its last one, or has yet to pass that.
func (h *Health) needsQuorumCheck(m *member) bool {
	x := &m.quorum
	if x.inFlight || (m.doubted <= x.sent && !x.waiting()) {
		return false
	}
	return x.sent == 0 || h.now-x.sent >= h.timeout/2+min(8*x.took, 2*h.timeout)
}

// seekProof sends the checks that could show m to be outdone.
func (h *Health) seekProof(m *member, period time.Duration) {
	if proved := h.provedAt(m); proved > 0 {
		if !h.outdone(m) && h.now >= proved && m.quorum.sent < proved {
			h.check(m, Quorum)
		}
		return
	}
	for _, r := range h.members {
		if x := r.exchange(m.proof()); r.betterThan(m) && (x.sent < m.since || h.now-x.sent >= period) {
			h.check(r, m.proof())
		}
	}
}

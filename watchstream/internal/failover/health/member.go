package health

import "time"

// member is whatever answers on one connection.
type member struct {
	Conn
	// symptom is worked out at every step. since is when the first evidence for it dates from.
	symptom Symptom
	since   time.Duration

	probe, quorum exchange
	// roundTrip is the shorter of its last two probes, so that one pause does not stretch it. fastest
	// is the shortest of all.
	roundTrip, fastest time.Duration
	// heard is its last sign of life. doubted is when there was last a reason for a quorum check.
	heard, doubted time.Duration

	// What it has said of itself. refusal is Leaderless, Learner or None, and refused is when the check
	// that last met it was sent.
	clusterID, memberID, term uint64
	revision                  int64
	refusal                   Symptom
	refused                   time.Duration
	defragmenting             bool

	// owed is a revision that another member showed at owedSince.
	owed      int64
	owedSince time.Duration

	streams int
	// newcomer is set from when it arrives or recovers until spread has considered it.
	newcomer bool
}

// Heard records that an answer, or a good part of one, has come from a member.
func (h *Health) Heard(id ID) {
	if m := h.member(id); m != nil {
		m.heard = h.now
	}
}

// Doubt records a reason to check a member, such as a call that is overdue.
func (h *Health) Doubt(id ID) {
	if m := h.member(id); m != nil {
		m.doubted = h.now
	}
}

// Defragmenting records what a member has announced.
func (h *Health) Defragmenting(id ID, is bool) {
	if m := h.member(id); m != nil {
		m.defragmenting = is
	}
}

// checked reports whether m has ever answered a probe.
func (m *member) checked() bool { return m.probe.answered > 0 }

func (m *member) well() bool { return m.checked() && m.symptom == None }

// patience is how long an answer may take where one is expected in roundTrip.
func (h *Health) patience(roundTrip time.Duration) time.Duration { return h.timeout/16 + 3*roundTrip }

func (h *Health) examine(m *member) {
	symptom, since := h.diagnose(m)
	if m.symptom == None {
		m.since = since
	} else if symptom == None && h.lasting(m) {
		h.welcome(m)
	}
	m.symptom = symptom
}

// diagnose returns m's symptom, and when the evidence for it began. The cases are in order of priority.
func (h *Health) diagnose(m *member) (Symptom, time.Duration) {
	quietSince := max(m.probe.since, m.heard)
	// A probe that has waited behind other answers shows a full link, on which gaps are longer too.
	queued := min(quietSince-m.probe.since, h.timeout/4)
	switch {
	case m.clusterID != 0 && m.clusterID != h.cluster:
		return Foreign, h.now
	case m.probe.waiting() && h.now-quietSince >= h.patience(max(m.roundTrip, queued)):
		return Silent, quietSince
	case m.refusal != None:
		return m.refusal, h.now
	case m.defragmenting:
		return Defragmenting, h.now
	case m.quorum.waiting() && m.probe.answered >= m.quorum.since && h.now-m.quorum.since >= h.patience(m.probe.took):
		// A probe has come through, so the quorum check is not merely waiting behind a large message.
		if m.revision < m.owed && m.probe.answered > m.owedSince {
			return Behind, min(m.quorum.since, m.owedSince)
		}
		return Behind, m.quorum.since
	default:
		return None, 0
	}
}

// lasting reports whether m has a symptom that is more than a hiccup.
func (h *Health) lasting(m *member) bool {
	switch m.symptom {
	case None:
		return false
	case Learner, Foreign:
		return true
	case Leaderless:
		return h.now-m.since >= h.timeout/2 || h.outdone(m)
	default:
		return h.now-m.since >= h.timeout+3*m.roundTrip
	}
}

// proof returns the kind of check that can show another member to be free of m's symptom. For a lag
// or a lost leader it takes a quorum, because the other may have the same trouble and not know it yet.
func (m *member) proof() Kind {
	if m.symptom == Behind || m.symptom == Leaderless {
		return Quorum
	}
	return Probe
}

func (m *member) betterThan(other *member) bool {
	return m.symptom.severity() < other.symptom.severity() && m.symptom != Silent && m.symptom != Learner
}

// provedAt returns when a better member passed a check that was sent since m's symptom began, or 0
// if none has. An answer counts only if it was prompt beside m's wait. Otherwise both may just be slow.
func (h *Health) provedAt(m *member) (first time.Duration) {
	for _, r := range h.members {
		x := r.exchange(m.proof())
		if !r.betterThan(m) || x.answered < m.since || (m.symptom != m.refusal && h.now-m.since < h.patience(x.took)) {
			continue
		}
		if at := x.answered + x.took; first == 0 || at < first {
			first = at
		}
	}
	return first
}

// outdone reports whether another member has proved better than m. A member without a leader must
// have said so again since then, because the election may be over.
func (h *Health) outdone(m *member) bool {
	proved := h.provedAt(m)
	return proved > 0 && (m.symptom != Leaderless || m.refused >= proved)
}

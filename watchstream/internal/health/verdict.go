package health

import "time"

// judge updates each member's symptom, and then moves its standing one step towards shunned, or
// back.
func (h *Health) judge() {
	if h.now-h.lastShunning > 4*doubled(h.Timeout, h.shunnings-2) {
		h.shunnings = 0
	}
	for _, m := range h.members {
		if m.standing != gone {
			h.examine(m)
		}
	}
	for _, m := range h.members {
		switch {
		case m.standing == trusted || m.standing == gone:
		case h.find(func(r *member) bool { return r.betterThan(m) }) == nil:
			if m.standing != suspect {
				h.stand(m, suspect)
			}
		case m.standing == suspect && h.find(func(r *member) bool { return h.vouches(r, m) }) != nil:
			h.stand(m, accused)
		case m.standing == accused && h.confirmed(m):
			h.shun(m)
		}
	}
}

func (h *Health) examine(m *member) {
	was := m.symptom
	if m.symptom = h.diagnose(m); m.symptom != was {
		m.prospect = prospect{}
	}
	switch {
	case m.symptom == was:
	case m.symptom == None:
		if m.standing == shunned {
			h.welcome(m)
		}
		h.stand(m, trusted)
		m.recovered = h.now
	case was == None:
		h.stand(m, suspect)
		m.ailing, h.inquiry = h.now, h.now
	}
}

func (h *Health) shun(m *member) {
	if (m.streams > 0 || h.Reach == AllCalls) && m.symptom == Silent && h.now-h.lastShunning >= h.Timeout/2 {
		h.shunnings, h.lastShunning = h.shunnings+1, h.now
	}
	h.stand(m, shunned)
}

// betterThan reports whether m looks better than other, which has a symptom. Any member that
// answers is better than a silent one, since even without a leader it serves watches.
func (m *member) betterThan(other *member) bool {
	if m.standing == gone || m.symptom == Learner || m.symptom == Silent {
		return false
	}
	return other.symptom == Silent || other.symptom == Learner || (m.symptom == None && m.sameCluster(other))
}

func (m *member) sameCluster(other *member) bool {
	a, b := m.latest.ClusterID, other.latest.ClusterID
	return a == b || a == 0 || b == 0
}

// proof returns the kind of check that can show another member to be free of m's symptom. For a lag
// or a lost leader it takes a quorum read, because the other member may have the same trouble and
// not know it yet.
func (m *member) proof() Kind {
	if m.symptom == Behind || m.symptom == Leaderless {
		return Quorum
	}
	return Local
}

// vouches reports whether r has proved to be better than m, by answering a check that was sent
// after the latest symptom appeared. The answer must be quick compared with how long m has had its
// symptom. Otherwise both may just be slow.
func (h *Health) vouches(r, m *member) bool {
	x := r.exchange(m.proof())
	patience := h.Timeout + h.now - m.ailing
	return r.betterThan(m) && h.settled(r) && x.answeredSince(h.inquiry) && 4*x.took <= patience
}

// settled reports false for a member that has only just recovered, since the others may be about to
// recover too.
func (h *Health) settled(m *member) bool { return m.recovered == 0 || h.now-m.recovered >= h.Timeout/2 }

// grace is the least time from accusing a member to shunning it. The end of an election,
// or of a pause of the whole cluster, reaches all members within it.
func (h *Health) grace() time.Duration { return h.Timeout / 8 }

// persists reports whether m's symptom has outlasted what an election would explain.
func (h *Health) persists(m *member) bool {
	after := m.ailing + h.Timeout/2
	return h.now >= after && (m.symptom == Silent || m.local.answeredSince(after))
}

// confirmed reports whether the accused member m still has its symptom after its last check. A
// silent member gets twice the round trip of a better member to answer that check.
func (h *Health) confirmed(m *member) bool {
	after := m.since + h.grace()
	if m.symptom != Silent {
		return m.local.answeredSince(after)
	}
	return h.find(func(r *member) bool { return h.vouches(r, m) && h.now >= max(after, m.since+2*r.roundTrip) }) != nil
}

package health

import "time"

// judge takes each member a step along the way from trusted to shunned, or back.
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
		m.prospect, m.reachable = unasked, false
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

// betterThan reports whether m looks better than other, which has a symptom. Any answer
// beats none, since a cluster without a leader still serves watches.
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

// proof returns the kind of check that shows a member to be free of m's symptom. That it
// has a leader and is up to date takes a quorum read, as it may just not know better yet.
func (m *member) proof() Kind {
	if m.symptom == Behind || m.symptom == Leaderless {
		return Quorum
	}
	return Local
}

// vouches reports whether r has shown, since the inquiry began, that it is better than m.
// An answer that took nearly as long as m has been silent shows no such thing.
func (h *Health) vouches(r, m *member) bool {
	x := r.exchange(m.proof())
	patience := h.Timeout + h.now - m.ailing
	return r.betterThan(m) && h.settled(r) && x.answeredSince(h.inquiry) && 4*x.took <= patience
}

// settled reports false for a member that has only just recovered, as the others may be about to.
func (h *Health) settled(m *member) bool { return m.recovered == 0 || h.now-m.recovered >= h.Timeout/2 }

// grace is the least time from accusing a member to shunning it. The end of an election,
// or of a pause of the whole cluster, reaches all members within it.
func (h *Health) grace() time.Duration { return h.Timeout / 8 }

// persists reports whether m's symptom has outlasted what an election would explain.
func (h *Health) persists(m *member) bool {
	after := m.ailing + h.Timeout/2
	return h.now >= after && (m.symptom == Silent || m.local.answeredSince(after))
}

// confirmed reports whether m has kept its symptom through its last chance. If it is silent,
// that is twice the time that a better member takes to answer.
func (h *Health) confirmed(m *member) bool {
	after := m.since + h.grace()
	if m.symptom != Silent {
		return m.local.answeredSince(after)
	}
	return h.find(func(r *member) bool { return h.vouches(r, m) && h.now >= max(after, m.since+2*r.roundTrip) }) != nil
}

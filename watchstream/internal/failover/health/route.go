package health

import (
	"slices"
	"time"
)

// Route says where new calls and streams go. They wait while it names no member.
type Route struct {
	// Calls lists the members that take turns at new calls.
	Calls []ID
	// Outdone lists the members whose reads are worth repeating on another.
	Outdone []ID
	// Home takes new streams.
	Home ID
	// Standby gives, for each member, the one on which to open a standby for its streams, if any.
	Standby map[ID]ID
	// OnlyLearners is set if every endpoint is known to be a learner.
	OnlyLearners bool
}

func (h *Health) route() Route {
	r := Route{Standby: make(map[ID]ID)}
	best := h.best()
	// With many members, an idle client checks each only rarely. So it calls those that it has heard from.
	recent := func(m *member) bool { return h.now-m.heard < 18*h.Tick() }
	if slices.ContainsFunc(best, recent) && best[0].symptom == None && h.now >= h.timeout {
		best = slices.DeleteFunc(best, func(m *member) bool { return !recent(m) })
	}
	for _, m := range best {
		r.Calls = append(r.Calls, m.ID)
	}
	learners := 0
	for _, m := range h.members {
		if h.outdone(m) {
			r.Outdone = append(r.Outdone, m.ID)
		}
		if standby := h.standbyFor(m); standby != nil {
			r.Standby[m.ID] = standby.ID
		}
		if m.symptom == Learner && h.twin(m) == nil {
			learners++
		}
	}
	r.OnlyLearners = learners > 0 && learners == len(h.endpoints)
	if h.home != nil {
		r.Home = h.home.ID
	}
	return r
}

// best returns the members with the mildest symptom. It leaves out those of another cluster, and
// those that may be until they have had a moment to say.
func (h *Health) best() (best []*member) {
	for _, m := range h.members {
		switch {
		case m.symptom == Foreign, h.cluster != 0 && !m.checked() && m.symptom == None:
		case len(best) == 0 || m.symptom.severity() < best[0].symptom.severity():
			best = []*member{m}
		case m.symptom.severity() == best[0].symptom.severity():
			best = append(best, m)
		}
	}
	return best
}

// chooseHome picks one of the best members at random. It prefers one that has streams, since each
// member with streams needs checks of its own.
func (h *Health) chooseHome() {
	if h.spreadAt > 0 && h.now >= h.spreadAt {
		h.spread()
	}
	best := h.best()
	if slices.Contains(best, h.spreadTo) && h.spreadTo.well() {
		h.home = h.spreadTo
		return
	}
	h.spreadTo = nil
	if used := slices.DeleteFunc(slices.Clone(best), func(m *member) bool { return m.streams == 0 }); len(used) > 0 {
		best = used
	}
	if len(best) == 0 {
		h.home = nil
	} else if !slices.Contains(best, h.home) {
		h.home = best[h.rand.IntN(len(best))]
	}
}

// standbyFor returns a well member at another endpoint than m's, or nil. Two endpoints may lead to one
// etcd, so it prefers another member id.
func (h *Health) standbyFor(m *member) *member {
	apart := func(r *member) bool { return r.well() && r.Endpoint != m.Endpoint }
	if r := h.find(func(r *member) bool { return apart(r) && r.memberID != m.memberID }); r != nil {
		return r
	}
	return h.find(apart)
}

// welcome notes that m is new or well again, and sets a time to consider moving to it. The time is
// jittered, so that a fleet does not come back all at once.
func (h *Health) welcome(m *member) {
	if h.now >= h.timeout/4 { // before that, the client's first connections are coming up
		unit := min(h.timeout, 2*time.Second)
		m.newcomer, h.spreadAt = true, h.now+10*unit+time.Duration(h.rand.Int64N(int64(25*unit)))
	}
}

// spread picks a well member at random, and moves to it only if it is a newcomer. Over many clients,
// that evens out the load with the fewest moves.
func (h *Health) spread() {
	if well := h.all((*member).well); len(well) > 0 {
		if m := well[h.rand.IntN(len(well))]; m.newcomer {
			h.spreadTo = m
		}
	}
	for _, m := range h.members {
		m.newcomer = false
	}
	h.spreadAt = 0
}

package health

import (
	"slices"
	"strings"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
)

// search is the state of dialling one endpoint after another to find a connection that works.
type search struct {
	// untried is the rest of the present sweep over the endpoints.
	untried []string
	dials   int
	next    time.Duration
	backoff backoff.Backoff
}

// chooseHome keeps the present home while it is usable, and otherwise picks one of the best members
// at random.
func (h *Health) chooseHome() {
	if m := h.home; m != nil && (m.standing == shunned || m.standing == gone) {
		h.home = nil
	}
	if h.home != nil && h.spreadAt > 0 && h.now >= h.spreadAt {
		h.spread()
	}
	if h.home != nil && (h.home.symptom == None || h.home.streams > 0) {
		return
	}
	var best []*member
	bestScore := 1
	for _, m := range h.members {
		if score := h.score(m); score > bestScore {
			best, bestScore = []*member{m}, score
		} else if score == bestScore {
			best = append(best, m)
		}
	}
	if len(best) > 0 && !slices.Contains(best, h.home) {
		h.home = best[h.Rand.IntN(len(best))]
	}
}

// score says how good a home m would be. Zero rules it out.
func (h *Health) score(m *member) int {
	if m.Endpoint == "" || m.local.answered == 0 || m.standing >= shunned || m.symptom == Silent || m.symptom == Learner {
		return 0
	}
	// Wait until every member has had time to answer, or every client would pick the quickest.
	if h.Reach == AllCalls && h.starting() {
		return 0
	}
	score := 1
	for _, other := range h.members {
		switch {
		case other == m || other.symptom == None:
		case h.Reach == Streams && !h.vouches(m, other) && h.holdsUp(other):
			return 0 // m is a spare, and may lead to the same member as other
		case !m.sameCluster(other):
			return 1
		}
	}
	if m.symptom == None {
		score += 2
	}
	if m.streams > 0 {
		score++
	}
	return score
}

// starting reports whether the client's first connections may still be coming up.
func (h *Health) starting() bool { return h.now < h.Timeout/4 }

// welcome notes that m is new or well again, and sets a time to consider moving to it. The
// time is jittered, so that a fleet does not come back all at once.
func (h *Health) welcome(m *member) {
	if h.Reach == AllCalls && !h.starting() {
		unit := min(h.Timeout, 2*time.Second)
		m.newcomer, h.spreadAt = true, h.now+10*unit+time.Duration(h.Rand.Int64N(int64(25*unit)))
	}
}

// spread picks a healthy member at random, and makes it home only if it is new or has recovered.
// Over many clients, that evens out the load with the fewest moves.
func (h *Health) spread() {
	well := slices.DeleteFunc(slices.Clone(h.members), func(m *member) bool { return m.standing != trusted || h.isSpare(m) })
	if len(well) > 0 {
		if m := well[h.Rand.IntN(len(well))]; m.newcomer {
			h.home, h.spreadTo = m, m.ID
		}
	}
	for _, m := range well {
		m.newcomer = false
	}
	h.spreadAt = 0
}

// isSpare reports whether m is a connection beyond the client's own.
func (h *Health) isSpare(m *member) bool {
	return m.Endpoint != "" && (h.Reach == Streams || h.find(m.sameEndpoint) != m)
}

func (h *Health) isOwn(m *member) bool { return m.standing != gone && !h.isSpare(m) }

func (m *member) sameEndpoint(other *member) bool {
	return other.Endpoint == m.Endpoint && other.standing != gone
}

// ownConnectionUnsafe reports whether etcd's balancer may give a new stream a shunned member, or
// has no connection to give it.
func (h *Health) ownConnectionUnsafe() bool {
	return h.find(h.isOwn) == nil || h.find(func(m *member) bool { return h.isOwn(m) && m.standing == shunned }) != nil
}

// holdsUp reports whether m's symptom affects a stream: one that is on m, or one that is opening
// and may land there.
func (h *Health) holdsUp(m *member) bool {
	streams := m.streams
	if m.symptom == Leaderless {
		streams -= m.requireLeader
	}
	return m.symptom != None && (streams > 0 || (h.opening && m.Endpoint == ""))
}

// lookAfterConnections closes the connections that are not needed, and dials while a better one is
// wanted.
func (h *Health) lookAfterConnections() {
	wanted := h.find(h.wantsAnother)
	h.plan.Searching = wanted != nil || h.unconnected()
	for _, m := range slices.Clone(h.members) {
		if m.streams == 0 && h.superfluous(m, h.plan.Searching) {
			h.drop(m)
		}
	}
	if !h.plan.Searching {
		h.search.untried, h.search.dials = nil, 0
		if h.now-h.search.next > h.search.backoff.Limit {
			h.search.backoff.Reset()
		}
		return
	}
	if h.now >= h.search.next && len(h.endpoints) > 0 {
		h.dial(wanted)
	}
}

// unconnected reports whether streams have waited long for gRPC to connect. gRPC's own attempts
// grow to two minutes apart, so we then dial too.
func (h *Health) unconnected() bool {
	return h.longestDown >= 3*h.Timeout && h.home == nil && h.find(h.isOwn) == nil
}

// wantsAnother reports whether a new connection may do better than m. That is so if m is silent,
// because a NAT may have forgotten the connection. It is also so if m is the only endpoint, because
// that may be a load balancer.
func (h *Health) wantsAnother(m *member) bool {
	promising := m.symptom == Silent || (m.symptom != None && len(h.endpoints) == 1 && h.persists(m))
	urgent := h.find(func(r *member) bool { return r.betterThan(m) && !h.isSpare(r) }) == nil
	if h.Reach == AllCalls {
		return promising && !h.isSpare(m) && (urgent || h.now-m.ailing >= 2*h.Timeout)
	}
	return (m.standing >= accused || (promising && urgent)) && h.holdsUp(m) && (h.home == nil || h.home == m)
}

// superfluous reports whether m's connection can be closed, given that no stream is on it.
func (h *Health) superfluous(m *member, searching bool) bool {
	switch {
	case m.standing == gone:
		return true
	case h.Reach == AllCalls && !h.isSpare(m):
		return h.find(func(r *member) bool { return h.replaces(r, m) }) != nil
	case h.Reach == AllCalls:
		first := h.find(m.sameEndpoint)
		return first.symptom == None || (m.symptom != None && !m.betterThan(first))
	case !h.isSpare(m):
		return false
	case m == h.home:
		return !h.ownConnectionUnsafe() && h.find(h.holdsUp) == nil
	default:
		helps := func(other *member) bool { return h.holdsUp(other) && m.betterThan(other) }
		return !searching || (m.symptom != None && h.find(helps) == nil)
	}
}

// replaces reports whether r is a second connection to the endpoint of m that has taken over
// from it. Once r has the streams, that holds even if m recovers.
func (h *Health) replaces(r, m *member) bool {
	return m.sameEndpoint(r) && ((m.standing == shunned && h.vouches(r, m)) || (r.standing == trusted && r.streams > 0))
}

func (h *Health) drop(m *member) {
	h.members = slices.DeleteFunc(h.members, func(other *member) bool { return other == m })
	if h.plan.Drop == nil {
		h.plan.Drop = make(map[ID]Symptom)
	}
	h.plan.Drop[m.ID] = m.symptom
	if h.home == m {
		h.home = nil
	}
}

// dial plans a dial of one endpoint, to replace m, which may be nil. If another member has proved
// better than m, the first pass over the endpoints is quick. All other dials back off.
func (h *Health) dial(m *member) {
	s := &h.search
	if len(s.untried) == 0 {
		s.untried = h.sweep(m)
	}
	if len(s.untried) > 0 {
		h.plan.Dial, s.untried = s.untried[0], s.untried[1:]
	}
	if s.dials++; h.Reach == Streams && m != nil && m.standing >= accused && s.dials < len(h.endpoints) {
		s.next = h.now + h.grace()
	} else {
		s.next = h.now + s.backoff.Next()
	}
}

// sweep returns the endpoints that are worth dialling, in random order but with m's last.
func (h *Health) sweep(m *member) []string {
	var first, last []string
	for _, i := range h.Rand.Perm(len(h.endpoints)) {
		endpoint := h.endpoints[i]
		at := func(r *member) bool { return r.Endpoint == endpoint && r.standing != gone }
		switch own := h.find(at); {
		case h.find(func(r *member) bool { return at(r) && h.isSpare(r) && r.streams == 0 }) != nil:
		case h.Reach == AllCalls && own != nil && !h.wantsAnother(own):
		case m != nil && (endpoint == m.Endpoint || (m.Addr != "" && strings.HasSuffix(endpoint, m.Addr))):
			last = append(last, endpoint)
		default:
			first = append(first, endpoint)
		}
	}
	return append(first, last...)
}

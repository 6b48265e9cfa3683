// Package health decides, for one client, which members to prefer and when to check them. It has no
// goroutines, I/O or clock: answers and elapsed time go in, and a [Plan] comes out.
//
// A member is whatever answers on one connection: an etcd member, or a proxy. What follows from a
// symptom depends on what acting on it would cost:
//
//   - New calls avoid a member as soon as it has a symptom, if another has none.
//   - Reads in flight are repeated once the member is outdone: another has since passed the same
//     check, and promptly.
//   - Watches move once it is outdone and the symptom has lasted for the timeout.
//
// So when the whole cluster is slow or has no quorum, nothing is repeated and nothing moves.
package health

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
)

// ID names one connection. A connection that is made later has a higher ID, and none has 0.
type ID uint64

// Conn is a connection that takes new calls.
type Conn struct {
	ID       ID
	Endpoint string
}

// Input is what the client has at the moment of a [Health.Step].
type Input struct {
	Endpoints []string
	Conns     []Conn
	Streams   []*Stream
}

// Plan is the work that [Health.Step] asks its caller to do.
type Plan struct {
	// Checks are each to be sent, and to get one call of [Health.Answer].
	Checks []Check
	// Redial lists connections whose endpoints are to get another. Drop lists those to close once
	// their calls have finished.
	Redial, Drop []ID
	Route        Route
	// Next is the time after which to call Step again.
	Next time.Duration
}

// Health is not safe for concurrent use.
type Health struct {
	// timeout is how long a symptom must last before watches move. All other times are multiples of it.
	timeout time.Duration
	rand    *rand.Rand
	// now is the sum of the elapsed times given to Advance. It is not the wall clock, so a process
	// that was suspended does not wake up to find every member overdue.
	now, lastStep time.Duration
	endpoints     map[string]*endpoint
	members       []*member // in the order of their arrival
	plan          Plan

	// cluster is the id of the cluster that the client follows, or 0 while none is known.
	cluster uint64
	// lastTurn is when a member without streams last had its routine check.
	lastTurn time.Duration
	// home takes new streams. spreadTo, if set, is a member that working streams move to as well, and
	// spreadAt is when to consider choosing one, or 0 for never.
	home, spreadTo *member
	spreadAt       time.Duration
}

// endpoint is what is remembered of an address from one connection to the next.
type endpoint struct {
	// cluster is the id that it last showed. answering is when it last had a member that was not silent.
	cluster   uint64
	answering time.Duration
	// nextDial is the earliest time for a second connection to it.
	nextDial time.Duration
	backoff  backoff.Backoff
}

// start is the time of a new Health. It is above zero, which can then stand for never.
const start = time.Nanosecond

// New returns the health of a client that has no connection yet.
func New(timeout time.Duration, r *rand.Rand) *Health {
	return &Health{timeout: timeout, rand: r, now: start, endpoints: make(map[string]*endpoint)}
}

// Tick is the longest time between two steps.
func (h *Health) Tick() time.Duration { return h.timeout / 8 }

// Advance lets time pass. What health is told next has happened by then.
func (h *Health) Advance(elapsed time.Duration) { h.now += elapsed }

// Step updates the Advice of each stream, and returns what is to be done. Call it after [Plan.Next],
// and soon after any news.
func (h *Health) Step(in Input) Plan {
	elapsed := h.now - h.lastStep
	h.lastStep = h.now
	h.take(in)
	h.chooseCluster()
	for _, m := range h.members {
		h.examine(m)
	}
	h.planChecks()
	h.planConnections()
	h.chooseHome()
	for _, s := range in.Streams {
		h.advise(s, elapsed)
	}
	plan := h.plan
	plan.Route, plan.Next, h.plan = h.route(), h.untilNextStep(), Plan{}
	return plan
}

// take brings the endpoints and the members up to date.
func (h *Health) take(in Input) {
	for name := range h.endpoints {
		if !slices.Contains(in.Endpoints, name) {
			delete(h.endpoints, name)
		}
	}
	for _, name := range in.Endpoints {
		if h.endpoints[name] == nil {
			h.endpoints[name] = &endpoint{answering: h.now, backoff: backoff.Backoff{First: 2 * h.timeout, Limit: 15 * h.timeout, Rand: h.rand}}
		}
	}
	h.members = slices.DeleteFunc(h.members, func(m *member) bool {
		return !slices.Contains(in.Conns, m.Conn) || h.endpoints[m.Endpoint] == nil
	})
	for _, c := range in.Conns {
		if h.member(c.ID) == nil && h.endpoints[c.Endpoint] != nil {
			m := &member{Conn: c}
			h.members = append(h.members, m)
			h.welcome(m)
		}
	}
	for _, m := range h.members {
		m.streams = 0
	}
	for _, s := range in.Streams {
		if m := h.member(s.Member); m != nil {
			h.count(m, s)
		}
	}
}

// untilNextStep keeps steps on multiples of the tick, and of a finer one while a check is recent.
func (h *Health) untilNextStep() time.Duration {
	tick := h.Tick()
	for _, m := range h.members {
		if (m.probe.waiting() && h.now-m.probe.since < 2*h.timeout) || (m.quorum.waiting() && h.now-m.quorum.since < 2*h.timeout) {
			tick = h.Tick() / 5
		}
	}
	return tick - (h.now-start)%tick
}

// member returns nil if the connection takes no new calls.
func (h *Health) member(id ID) *member {
	return h.find(func(m *member) bool { return m.ID == id })
}

// find returns the first member that matches, or nil.
func (h *Health) find(match func(*member) bool) *member {
	if i := slices.IndexFunc(h.members, match); i >= 0 {
		return h.members[i]
	}
	return nil
}

func (h *Health) all(match func(*member) bool) []*member {
	return slices.DeleteFunc(slices.Clone(h.members), func(m *member) bool { return !match(m) })
}

// Package health decides, for one client, which members are well, when to ask them, and
// where its streams belong. It has no goroutines, I/O or clock: answers and the passing
// of time go in, and a [Plan] comes out.
//
// Health belongs to a member, not to a stream. Each round asks every member for its
// revision. One that is silent, has no leader or stays behind the others has a symptom,
// and is shunned once another member has shown that it can do better. So when the whole
// cluster is slow or has no quorum, nothing moves.
//
// A check may move a watch. Only proof of a rollback may end one.
package health

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// Reach is how much say health has in where a client's calls go.
type Reach uint8

const (
	// Blind is a bare WatchClient. It counts as one member, which only a new stream can
	// check, so it is checked only while a stream waits.
	Blind Reach = iota
	// Streams is a client with etcd's own balancer. A stream can be kept from a member
	// only by putting it on a spare connection.
	Streams
	// AllCalls is a client whose balancer follows the [Route].
	AllCalls
)

// Config is fixed for the life of a [Health].
type Config struct {
	Reach Reach
	// Timeout is how long a member may be silent or behind. All other times are
	// multiples of it. Zero turns off all checks.
	Timeout time.Duration
	// Refresh is the time between two refreshes of a stream's cursors, or 0 for never.
	Refresh time.Duration
	Rand    *rand.Rand
}

// Tick returns how much time may pass between two calls of [Health.Step].
func (c Config) Tick() time.Duration {
	tick := 250 * time.Millisecond
	for _, d := range []time.Duration{c.Timeout / 8, c.Refresh / 4} {
		if d > 0 {
			tick = min(tick, d)
		}
	}
	return tick
}

// Plan is what [Health.Step] wants done.
type Plan struct {
	Checks []Check
	// Explore asks which connections the client has.
	Explore bool
	// Searching is set while a better connection is wanted, and Dial is an endpoint to try now.
	Searching bool
	Dial      string
	// Drop has the connections to close, and what was wrong with each, if anything.
	Drop   map[ID]Symptom
	Orders []Order
	Route  Route
}

// Route says where new calls and streams go.
type Route struct {
	// Shunned has the members that are to be kept clear of. Some other member is better.
	Shunned map[ID]Symptom
	// Home takes new streams. If it is "", they go wherever the balancer sends them.
	Home ID
	// TokenWorks is set if Home has just accepted the client's token, so that a stream
	// needs no login.
	TokenWorks bool
	// OnlyLearners is set if every endpoint is known to be a learner.
	OnlyLearners bool
}

// Health is not safe for concurrent use.
type Health struct {
	Config
	// now adds up what Step is told has passed, so a process that was suspended does not
	// wake up to find every member overdue.
	now       time.Duration
	endpoints []string
	members   []*member                        // oldest first
	streams   collection.List[Stream, *Stream] // in the order of their next visits
	plan      Plan

	// longestDown is the most time that any stream has been without a session that
	// answers, and opening is set while one is slow to be placed by the balancer.
	longestDown time.Duration
	opening     bool

	nextRound, nextVisit time.Duration
	// inquiry is when a member last gained a symptom. Only later checks vouch for another.
	inquiry time.Duration
	// shunnings counts those that followed one another closely, up to lastShunning.
	shunnings    int
	lastShunning time.Duration

	home   *member // nil if there is none
	search search
	// spreadAt is when to consider moving home to a newcomer, or 0.
	spreadAt time.Duration
	// spreadTo is the newcomer that was last made home. Healthy streams follow no other
	// change of home, as that would cost requests and even out nothing.
	spreadTo ID
	audit    audit
}

// New returns the health of a client that has no connection yet.
func New(c Config) *Health {
	h := &Health{Config: c}
	h.nextRound = c.Timeout / 4 // so that a short watch costs no check
	h.search.backoff = backoff.Backoff{First: 2 * c.Timeout, Limit: 15 * c.Timeout, Rand: c.Rand}
	h.audit.backoff = backoff.Backoff{First: 2 * h.auditPeriod(), Limit: 6 * h.auditPeriod(), Rand: c.Rand}
	h.audit.next = h.auditPeriod()
	return h
}

// Step advances the time, and returns what is to be done. Call it every [Config.Tick],
// and with no time elapsed after any other method. Bring each [Stream]'s Status up to
// date first.
func (h *Health) Step(elapsed time.Duration, endpoints []string) Plan {
	h.now += elapsed
	h.endpoints = endpoints
	if h.Timeout > 0 {
		h.census()
		h.judge()
		h.chooseHome()
		h.lookAfterStreams(elapsed)
		h.lookAfterConnections()
		h.ask()
	}
	h.visit()
	plan := h.plan
	plan.Route, h.plan = h.route(), Plan{}
	return plan
}

func (h *Health) route() Route {
	var r Route
	learners := 0
	for _, m := range h.members {
		if m.standing == shunned {
			if r.Shunned == nil {
				r.Shunned = make(map[ID]Symptom)
			}
			r.Shunned[m.ID] = m.symptom
		}
		if m.symptom == Learner && !h.isSpare(m) {
			learners++
		}
	}
	r.OnlyLearners = learners > 0 && learners >= len(h.endpoints)
	if m := h.home; m != nil {
		r.Home, r.TokenWorks = m.ID, m.latest.Revision > 0
	}
	return r
}

func (h *Health) member(id ID) *member {
	return h.find(func(m *member) bool { return m.ID == id })
}

// find returns the oldest member that matches, or nil.
func (h *Health) find(match func(*member) bool) *member {
	if i := slices.IndexFunc(h.members, match); i >= 0 {
		return h.members[i]
	}
	return nil
}

// doubled returns d doubled n times, but no more than 32 times d.
func doubled(d time.Duration, n int) time.Duration { return max(d, d<<min(max(n, 0), 5)) }

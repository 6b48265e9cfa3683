// Package health decides, for one client, which members are well, when to check them, and which
// member each watch stream should use. It has no goroutines, I/O or clock: answers and elapsed time
// go in, and a [Plan] comes out.
//
// Health belongs to a member, not to a stream. About once per timeout, in a round, every member is
// asked for its revision. A member that is silent, has no leader or stays behind the others has a
// symptom. It is shunned, which means that calls avoid it, only after another member has proved to
// be better. So when the whole cluster is slow or has no quorum, nothing moves.
//
// A check may move a watch. Only proof of a rollback may end one.
//
// Words used here:
//   - A member is whatever answers on one connection: an etcd member, or a proxy.
//   - Home is the member on which new streams are opened.
//   - A spare is a connection that we dial in addition to the client's own.
//   - A session is one gRPC stream. A [Stream] outlives its sessions.
//   - A cursor is the revision after which a watch would resume.
package health

import (
	"math/rand/v2"
	"slices"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// Reach says which of a client's calls health can steer.
type Reach uint8

const (
	// Blind is a bare WatchClient, which counts as one member. Checking it takes a new stream, so
	// it is checked only while a stream is waiting for an answer.
	Blind Reach = iota
	// Streams is a client with etcd's own balancer. Only watch streams can be steered, by putting
	// them on a spare connection.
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

// Plan is the work that [Health.Step] asks its caller to do.
type Plan struct {
	Checks []Check
	// Explore asks the caller to find out which connections the client has.
	Explore bool
	// Searching is set while a better connection is wanted. Dial is an endpoint to try now, or "".
	Searching bool
	Dial      string
	// Drop lists the connections to close, each with its symptom or None.
	Drop   map[ID]Symptom
	Orders []Order
	Route  Route
}

// Route says where new calls and streams go.
type Route struct {
	// Shunned lists the members to avoid. For each of them, some other member is better.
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
	// now is the sum of the elapsed times given to Step. It is not the wall clock, so a process
	// that was suspended does not wake up to find every member overdue.
	now       time.Duration
	endpoints []string
	members   []*member                        // oldest first
	streams   collection.List[Stream, *Stream] // in the order of their next visits
	plan      Plan

	// longestDown is the longest time that any stream has been without a working session. opening
	// is set while some stream has waited over a tick for the balancer to give it a connection.
	longestDown time.Duration
	opening     bool

	// lastRound is 0 before the first round.
	lastRound, nextVisit time.Duration
	// lastLogin is 0 for the login that came with the client.
	lastLogin time.Duration
	// inquiry is when a member last gained a symptom. Only a check that was sent since then can
	// prove another member to be better.
	inquiry time.Duration
	// shunnings counts the silent members that were shunned in quick succession. lastShunning is
	// the time of the latest.
	shunnings    int
	lastShunning time.Duration

	home   *member // nil if there is none
	search search
	// spreadAt is when to consider making a new or recovered member home, or 0 for never.
	spreadAt time.Duration
	// spreadTo is the new or recovered member that was last made home. Healthy streams move only to
	// this one. Following any other change of home would cost requests and even out no load.
	spreadTo ID
	audit    audit
}

// New returns the health of a client that has no connection yet.
func New(c Config) *Health {
	h := &Health{Config: c}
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

// route sums up the present verdicts.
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

package sim

import (
	"slices"
	"strconv"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// This file does what package members does: it runs health's checks and passes on its orders.

const stallTimeout = 2 * time.Second

// fault is what is wrong with a member.
type fault int

const (
	working fault = iota
	deadLink
	partitioned
	lagging
)

// network is the client's connections, one to each member.
type network struct {
	health    *health.Health
	route     health.Route
	endpoints []string
	faults    []fault
	checks    []health.Check // in flight
	// staleRead is set if the last audit was stale. Two in a row never are.
	staleRead bool
}

func memberID(member int) health.ID { return health.ID(strconv.Itoa(member)) }

func memberOf(id health.ID) int { return int(id[0] - '0') }

func (s *sim) startHealth() {
	s.network = network{}
	n := &s.network
	n.health = health.New(health.Config{Reach: health.AllCalls, Timeout: stallTimeout, Refresh: 5 * time.Second, Rand: s.rng})
	n.faults = make([]fault, len(s.dialects))
	for i := range s.dialects {
		n.endpoints = append(n.endpoints, string(memberID(i)))
		n.health.Connected(health.Conn{ID: memberID(i), Endpoint: n.endpoints[i]})
	}
	for _, d := range s.drivers {
		d.record = health.Stream{}
		n.health.Add(&d.record)
	}
}

// place returns the member for a new session.
func (s *sim) place() int {
	if home := s.network.route.Home; home != "" && s.chance(50) {
		return memberOf(home)
	}
	return s.rng.IntN(len(s.dialects))
}

// breakMember gives one member a fault, and heals the others.
func (s *sim) breakMember() {
	if faults := s.network.faults; len(faults) > 1 {
		clear(faults)
		faults[s.rng.IntN(len(faults))] = pick(s, []fault{working, deadLink, partitioned, lagging})
	}
}

// pass lets time go by, and answers the checks as they come.
func (s *sim) pass(d time.Duration, between func()) {
	for tick := s.network.health.Tick(); d > 0; d -= tick {
		s.stepHealth(tick)
		for s.answerCheck() {
			s.stepHealth(0)
		}
		between()
	}
}

func (s *sim) stepHealth(elapsed time.Duration) {
	n := &s.network
	for _, d := range s.drivers {
		d.record.Status = health.Status{Session: d.session, Member: memberID(d.conn.member), Open: true}
		d.stream.Status(&d.record.Status)
	}
	plan := n.health.Step(elapsed, n.endpoints)
	n.route, n.checks = plan.Route, append(n.checks, plan.Checks...)
	for _, o := range plan.Orders {
		if i := slices.IndexFunc(s.drivers, func(d *driver) bool { return &d.record == o.Stream }); i >= 0 {
			s.drivers[i].obey(o)
		}
	}
}

func (d *driver) obey(o health.Order) {
	switch o.Action {
	case health.Probe:
		d.stream.Probe()
	case health.Refresh:
		d.stream.Refresh()
	case health.HandOver:
		d.stream.HandOver()
	case health.End:
		d.stream.RolledBack(o.History, o.Err)
	case health.Move:
		d.sim.reached["move"]++
		d.mustMove = true
	case health.Report:
	}
}

// answerCheck answers one check that can be answered, if there is one.
func (s *sim) answerCheck() bool {
	n := &s.network
	i := slices.IndexFunc(n.checks, func(c health.Check) bool {
		f := n.faults[memberOf(c.Member)]
		return f != deadLink && (f != lagging || c.Kind != health.Quorum)
	})
	if i < 0 {
		return false
	}
	c := n.checks[i]
	n.checks = slices.Delete(n.checks, i, i+1)
	a := s.answer(c, memberOf(c.Member))
	a.Took = time.Millisecond
	n.health.Answer(c, a)
	return true
}

func (s *sim) answer(c health.Check, member int) health.Answer {
	n, st := &s.network, s.store
	switch {
	case n.faults[member] == partitioned:
		return health.Answer{Outcome: health.NoLeader}
	case c.Kind == health.Past && c.Revision < st.compacted:
		s.reached["postponed"]++
		return health.Answer{Outcome: health.Compacted}
	case c.Kind == health.Ping:
		return health.Answer{Outcome: health.Answered}
	case s.dialects[0] == wire.Foreign && !s.proxy:
		return health.Answer{Outcome: health.Refused}
	case c.Kind == health.Quorum:
		st.applied[member] = st.rev
		if c.Stream == nil {
			break
		}
		if n.staleRead = !n.staleRead && s.faulty && s.chance(30); n.staleRead {
			s.reached["stale read"]++
			return health.Answer{Outcome: health.Answered, ClusterID: st.id, Revision: 1}
		}
	}
	return health.Answer{Outcome: health.Answered, ClusterID: st.id, Revision: st.applied[member]}
}

// outlast lets a member's fault stand, and checks that every stream has left it in time.
func (s *sim) outlast() {
	n := &s.network
	sick := slices.IndexFunc(n.faults, func(f fault) bool { return f != working })
	if sick < 0 || s.interrupted || !s.chance(30) {
		return
	}
	s.write()
	s.calmly(func() { s.pass(10*stallTimeout, s.settle) })
	for _, d := range s.drivers {
		if d.conn.member == sick {
			s.failf("a stream stayed on member %d, with the fault %d", sick, n.faults[sick])
		}
	}
	s.reached["left"]++
}

// rollBack restores an earlier revision under the same cluster id. Nothing is written until
// health has had its time, as no client can notice a rollback that writes have made up for.
func (s *sim) rollBack() {
	if (s.dialects[0] == wire.Foreign && !s.proxy) || len(s.drivers) == 0 || s.interrupted || !s.chance(30) {
		return
	}
	s.calmly(func() {
		clear(s.network.faults)
		s.settle()
		st := s.store
		to := 1 + s.rng.Int64N(st.rev)
		st.rev, st.compacted = to, min(st.compacted, to)
		st.events = slices.DeleteFunc(st.events, func(ev *mvccpb.Event) bool { return ev.Kv.ModRevision > to })
		for i := range st.applied {
			st.applied[i] = to
		}
		for _, o := range s.active() {
			o.rolledBack(to)
		}
		for _, d := range slices.Clone(s.drivers) {
			d.reconnect()
		}
		s.pass(7*stallTimeout, s.settle)
		for _, o := range s.active() {
			o.check(o.lost == 0 || o.lost > max(o.told, o.lastEvent), "outlived a rollback to %d", to)
			o.lost = 0
		}
	})
}

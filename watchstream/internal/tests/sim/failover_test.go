package sim

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// This file plays the part of failover. Its advice may be right, wrong or late.

// fault is what is wrong with a member.
type fault int

const (
	working fault = iota
	deadLink
	lagging
)

var (
	errUnwell   = errors.New("the member is unwell")
	errRestored = fmt.Errorf("%w: a check has proved it", wire.ErrClusterChanged)
)

func memberName(member int) string { return string(rune('A' + member)) }

// place returns the member for a new stream.
func (s *sim) place(apartFrom *driver) int {
	var well, all []int
	for member, f := range s.faults {
		if apartFrom != nil && apartFrom.conn.member == member {
			continue
		}
		if all = append(all, member); f == working {
			well = append(well, member)
		}
	}
	switch {
	case len(well) == 0 || (s.faulty && s.chance(20)):
		return pick(s, all)
	case s.orderly:
		return well[0]
	default:
		return pick(s, well)
	}
}

// hasSpare reports whether a member other than that of d is well.
func (d *driver) hasSpare() bool {
	others := slices.Delete(slices.Clone(d.sim.faults), d.conn.member, d.conn.member+1)
	return slices.Contains(others, working)
}

// advise gives d the advice that its member's state calls for.
func (d *driver) advise() {
	s := d.sim
	a := route.Advice{Spare: d.hasSpare()}
	if s.faults[d.conn.member] != working {
		a.Trouble, a.Move = errUnwell, true
	}
	d.follow(a)
}

// misadvise moves d for no good reason.
func (d *driver) misadvise() {
	d.follow(route.Advice{Spare: d.hasSpare(), Move: true, Trouble: pick(d.sim, []error{nil, errUnwell})})
}

func (d *driver) follow(a route.Advice) {
	if a.Move {
		d.sim.reached["move"]++
	}
	d.stream.Advise(a)
	if a.Move && !d.connected {
		d.disconnect()
	}
}

func (s *sim) adviseAll() {
	for _, d := range slices.Clone(s.drivers) {
		d.advise()
	}
	s.settle()
}

// breakMember gives one member a fault, and heals the others.
func (s *sim) breakMember() {
	if len(s.faults) > 1 {
		clear(s.faults)
		s.faults[s.rng.IntN(len(s.faults))] = pick(s, []fault{working, deadLink, lagging})
	}
}

// recover ends all faults, and gives every watch the time to catch up.
func (s *sim) recover() {
	clear(s.faults)
	s.settle()
	s.resume()
	for range 2 { // the first may start streams
		s.adviseAll()
	}
	s.pass(2 * refreshPeriod)
	s.adviseAll()
	s.pass(time.Second)
}

// someStream returns one that has watchers, after a recovery, or nil.
func (s *sim) someStream() *driver {
	s.recover()
	used := slices.DeleteFunc(slices.Clone(s.drivers), func(d *driver) bool { return len(d.conn.watches) == 0 })
	if len(used) == 0 {
		return nil
	}
	return pick(s, used)
}

// passingFault has a member fail just before a compaction, so that its watches cannot move. It must
// end none of them.
func (s *sim) passingFault() {
	if len(s.servers) == 1 || !s.chance(30) {
		return
	}
	s.calmly(func() {
		d := s.someStream()
		if d == nil {
			return
		}
		before := len(s.active())
		s.faults[d.conn.member] = deadLink
		for range 3 {
			s.write()
			s.settle()
		}
		s.store.compacted = s.store.rev
		s.adviseAll()
		s.pass(20 * time.Second)
		s.recover()
		if after := len(s.active()); after != before {
			s.failf("a fault that passed ended %d watches", before-after)
		}
		s.reached["fault passed"]++
	})
}

// lastingFault lets a member's fault stand. Every watch must leave it, or end after a minute.
func (s *sim) lastingFault() {
	sick := slices.IndexFunc(s.faults, func(f fault) bool { return f != working })
	if sick < 0 || !s.chance(30) {
		return
	}
	s.write()
	s.calmly(func() {
		s.resume()
		for range 2 {
			s.adviseAll()
		}
		s.pass(time.Minute - 5*time.Second)
		onSick := func(d *driver) bool { return d.conn.member == sick }
		if slices.ContainsFunc(s.drivers, onSick) {
			s.reached["waited in vain"]++
		}
		if s.pass(7 * time.Second); slices.ContainsFunc(s.drivers, onSick) {
			s.failf("a stream stayed on member %d, with the fault %d", sick, s.faults[sick])
		}
		for _, o := range s.active() {
			o.checkComplete(false)
		}
		s.reached["left"]++
	})
}

// standIn cuts the link to one member. With a standby, every event must come with no advice and no wait.
func (s *sim) standIn() {
	if !s.config.Standby || len(s.servers) == 1 || !s.honest() || s.failed {
		return
	}
	s.calmly(func() {
		d := s.someStream()
		if d == nil {
			return
		}
		s.faults[d.conn.member] = deadLink
		s.writeKeys(0, 1, 2, 3)
		s.settle()
		for _, o := range s.active() {
			o.checkEvents()
		}
		s.reached["stood in"]++
	})
}

// rollBack restores an earlier revision under the same cluster id, and failover proves it.
func (s *sim) rollBack() {
	if (s.servers[0] == foreign && !s.proxy) || !s.chance(30) {
		return
	}
	s.calmly(func() {
		clear(s.faults)
		if s.settle(); len(s.drivers) == 0 {
			return
		}
		var seen route.Status
		s.drivers[0].stream.Report(&seen)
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
		s.drivers[0].stream.RolledBack(seen.History, errRestored)
		s.settle()
		s.resume()
		s.settle()
		for _, o := range s.active() {
			o.check(o.lastEvent == 0 && o.told == 0, "outlived a rollback to %d", to)
			o.lost = 0
		}
	})
}

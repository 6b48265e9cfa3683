// Package health decides when a stream looks unwell. It only raises suspicion:
// package members finds out whether there is anything to it.
//
// It counts ticks and has no clock, so a process that was suspended does not wake
// up to find every stream overdue.
package health

import (
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// TicksPerTimeout is how many ticks make the stall timeout.
	TicksPerTimeout = 6
	// CheckEvery is the number of ticks between two pings, and between two reads.
	CheckEvery = 2

	// A stream that has not connected has nothing to lose by trying elsewhere.
	connectTicks = 2
	// One read that times out may have met an election.
	maxLostReads = 2
)

// Symptom is what seems to be wrong with a stream.
type Symptom uint8

// The symptoms, from the one that hides the others.
const (
	None Symptom = iota
	// Unconnected is a stream with no connection that has answered.
	Unconnected
	// Silent is a stream that has not answered its pings.
	Silent
	// Behind is a member that has not reached a revision that the cluster had a timeout ago.
	Behind
	// Isolated is a member that has no leader, or a cluster that serves no read.
	Isolated
)

func (s Symptom) String() string {
	return [...]string{
		None:        "is healthy",
		Unconnected: "cannot connect",
		Silent:      "has stopped answering",
		Behind:      "is on a member that stays behind the cluster",
		Isolated:    "is on a member that has no contact with a leader",
	}[s]
}

// Detector follows one stream. The zero value has seen nothing wrong.
type Detector struct {
	heard uint64
	// These count consecutive ticks.
	unconnected, quiet, lagging int
	// target is the revision that the member is being waited for, and latest the
	// highest that a read has shown. The target stands still until it is reached.
	target, latest int64

	leaderless bool
	lostReads  int
}

// Tick takes the stream's status, once per tick.
func (d *Detector) Tick(st engine.Status) Symptom {
	if st.Dialect == wire.Unknown {
		*d = Detector{unconnected: d.unconnected + 1}
		if d.unconnected >= connectTicks {
			return Unconnected
		}
		return None
	}
	d.unconnected = 0

	d.quiet++
	if st.Heard != d.heard {
		d.heard, d.quiet = st.Heard, 0
	}
	d.lagging++
	// Only etcd itself puts its revision in the answer to a ping.
	if st.Head >= d.target || st.Dialect < wire.OldEtcd {
		d.target, d.lagging = max(d.latest, st.Seen), 0
	}

	switch {
	case d.quiet >= TicksPerTimeout:
		return Silent
	case d.lagging >= TicksPerTimeout:
		return Behind
	case d.leaderless || d.lostReads >= maxLostReads:
		return Isolated
	default:
		return None
	}
}

// Overdue reports whether the stream has been without a connection for a whole timeout.
func (d *Detector) Overdue() bool { return d.unconnected >= TicksPerTimeout }

// Target returns the revision that a healthy member has reached.
func (d *Detector) Target() int64 { return d.target }

// ReadAnswered records a linearizable read that the cluster answered, with its
// revision, or with 0 if it gave none.
func (d *Detector) ReadAnswered(revision int64) {
	d.latest, d.lostReads = max(d.latest, revision), 0
}

// ReadLost records a read that no member answered.
func (d *Detector) ReadLost() { d.lostReads++ }

// NoLeader records that the stream's own member said that it has no leader. Reads
// that other members answer do not undo that: only Acquit does.
func (d *Detector) NoLeader() { d.leaderless = true }

// Acquit records that the member was examined and found healthy.
func (d *Detector) Acquit() { d.lagging, d.leaderless, d.lostReads = 0, false, 0 }

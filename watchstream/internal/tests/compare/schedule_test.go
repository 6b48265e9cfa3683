package compare

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

// A schedule is all that happens to the clients in one run.
type schedule struct {
	tokens tokens
	steps  []step
}

// tokens says how clients log in.
type tokens string

const (
	noTokens     tokens = ""
	simpleTokens tokens = "simple tokens, which expire when unused"
	jwtTokens    tokens = "JSON web tokens, which expire when old"
)

// A step begins at a time after the workload has started. Steps may overlap.
type step struct {
	at, lasts time.Duration
	action    action
	on        role
	writes    int // of a flood
}

func (s step) end() time.Duration { return s.at + s.lasts }

// A role names a member by what it is when the workload starts.
type role string

const (
	home     role = "home" // the follower on which all watches and keep-alives start
	follower role = "the other follower"
	leader   role = "the leader"
)

var roles = []role{home, follower, leader}

type action string

// Faults of one member, or of the link to it.
const (
	pauseLink   action = "pause the link to"
	slowLink    action = "slow the link to"
	pauseMember action = "pause"
	partition   action = "partition"
	mute        action = "mute"
	lag         action = "lag"
	holdStore   action = "hold the store of"
	restart     action = "stop and restart"
)

var memberFaults = []action{pauseLink, slowLink, pauseMember, partition, mute, lag, holdStore, restart}

// What the cluster's operator does.
const (
	compact        action = "compact"
	changePassword action = "change the clients' password, and change it back"
	snapshot       action = "take a snapshot"
	restore        action = "restore the snapshot"
	flood          action = "flood the wide prefix"
	writeIdleKey   action = "write the idle key"
)

// What the clients do, besides watching and holding a lock.
const (
	makeCalls action = "read, write and lock"
	lockNames action = "lock six names at once"
	readLarge action = "read a large value"
)

func (s step) isFault() bool { return s.action == restore || slices.Contains(memberFaults, s.action) }

func (s step) breaksConnections() bool { return s.action == restore || s.action == restart }

func (s schedule) has(match func(step) bool) bool { return slices.ContainsFunc(s.steps, match) }

func (s schedule) does(a action) bool { return s.count(a) > 0 }

func (s schedule) count(a action) (n int) {
	for _, step := range s.steps {
		if step.action == a {
			n++
		}
	}
	return n
}

// faults returns the faults that have begun by the given time.
func (s schedule) faults(by time.Duration) []step {
	return slices.DeleteFunc(s.inOrder(), func(s step) bool { return !s.isFault() || s.at > by })
}

// longestOutage returns the longest stretch, up to the given time, in which some fault was always in force.
func (s schedule) longestOutage(by time.Duration) time.Duration {
	var longest, from, until time.Duration
	for _, fault := range s.faults(by) {
		if fault.at > until {
			from = fault.at
		}
		until = max(until, min(fault.end(), by))
		longest = max(longest, until-from)
	}
	return longest
}

func (s schedule) inOrder() []step {
	return slices.SortedStableFunc(slices.Values(s.steps), func(a, b step) int { return cmp.Compare(a.at, b.at) })
}

func (s schedule) String() string {
	lines := []string{"    with " + cmp.Or(string(s.tokens), "no authentication")}
	for _, step := range s.inOrder() {
		lines = append(lines, step.String())
	}
	return strings.Join(lines, "\n")
}

func (s step) String() string {
	line := fmt.Sprintf("%8.2fs  %s", s.at.Seconds(), s.action)
	if s.on != "" {
		line += " " + string(s.on)
	}
	if s.writes > 0 {
		line += fmt.Sprintf(" with %d writes", s.writes)
	}
	if s.lasts > 0 {
		line += fmt.Sprintf(" for %v", s.lasts)
	}
	return line
}

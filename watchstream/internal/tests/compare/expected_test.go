package compare

import (
	"slices"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// An expectedFailure is a kind of harm that is known and not yet mended. Delete it with its cause.
type expectedFailure struct {
	name    string
	matches func(schedule, finding) bool
	shownBy []schedule
}

var expectedFailures = []expectedFailure{
	{
		name: "a watch leaves a stream that would recover, and finds its revision compacted",
		matches: func(s schedule, f finding) bool {
			return f.harm == watchEnded && says(f.err, rpctypes.ErrCompacted) && movedAfter(s, f, compact)
		},
		shownBy: []schedule{
			{steps: []step{
				{at: 2 * time.Second, lasts: 6 * time.Second, action: partition, on: home},
				{at: 3 * time.Second, action: compact},
			}},
			{steps: []step{
				{at: 2 * time.Second, action: compact},
				{at: 2100 * time.Millisecond, lasts: 16 * time.Second, action: pauseLink, on: home},
			}},
			{tokens: jwtTokens, steps: []step{
				{at: 2 * time.Second, action: compact},
				{at: 12 * time.Second, lasts: 5 * time.Second, action: pauseLink, on: home},
			}},
		},
	},
	{
		name: "a watch leaves a stream that would recover, and cannot log in again",
		matches: func(s schedule, f finding) bool {
			return f.harm == watchEnded && isLoginError(f.err) && movedAfter(s, f, changePassword)
		},
		shownBy: []schedule{{tokens: simpleTokens, steps: []step{
			{at: time.Second, lasts: 5 * time.Second, action: pauseLink, on: home},
			{at: 3 * time.Second, lasts: 3 * time.Second, action: changePassword},
		}}},
	},
	{
		name: "a restore goes unnoticed once the cluster has passed its old revision",
		matches: func(s schedule, f finding) bool {
			return f.harm == wrongEvents && f.skipped.label == restored
		},
		shownBy: []schedule{{steps: []step{
			{at: 0, action: snapshot},
			{at: 6 * time.Second, lasts: 4 * time.Second, action: pauseLink, on: home},
			{at: 6 * time.Second, lasts: 4 * time.Second, action: pauseLink, on: follower},
			{at: 6 * time.Second, lasts: 4 * time.Second, action: pauseLink, on: leader},
			{at: 6100 * time.Millisecond, action: restore},
			{at: 6200 * time.Millisecond, action: writeIdleKey},
			{at: 6300 * time.Millisecond, action: flood, writes: 40},
		}}},
	},
	{
		name: "a read whose answer is arriving over a slow link is sent again",
		matches: func(s schedule, f finding) bool {
			return f.harm == moreReading && s.does(slowLink) && s.does(readLarge)
		},
		shownBy: []schedule{{steps: []step{
			{at: time.Second, lasts: 10 * time.Second, action: slowLink, on: home},
			{at: time.Second, lasts: 10 * time.Second, action: slowLink, on: follower},
			{at: time.Second, lasts: 10 * time.Second, action: slowLink, on: leader},
			{at: 1100 * time.Millisecond, action: readLarge},
		}}},
	},
}

// shortestSuspicion is how long a fault must last before it can move a stream.
const shortestSuspicion = 2 * time.Second

// movedAfter reports whether a fault before the finding could move a stream after the given action.
func movedAfter(s schedule, f finding, a action) bool {
	return slices.ContainsFunc(s.faults(f.at), func(fault step) bool {
		// A member takes a moment to catch up after its fault.
		inTime := func(s step) bool { return s.action == a && s.at <= min(f.at, fault.end()+time.Second) }
		return fault.lasts >= shortestSuspicion && s.has(inTime)
	})
}

func isExpected(s schedule, f finding) bool {
	return slices.ContainsFunc(expectedFailures, func(e expectedFailure) bool { return e.matches(s, f) })
}

func TestExpectedFailuresStillFail(t *testing.T) {
	// A race can spare a run. A mended fault spares them all.
	const attempts = 5
	for _, e := range expectedFailures {
		schedules := e.shownBy
		if testing.Short() {
			schedules = schedules[:1]
		}
		for _, s := range schedules {
			t.Run(e.name, func(t *testing.T) {
				for range attempts {
					findings := compare(t, s, replayTest(t))
					if slices.ContainsFunc(findings, func(f finding) bool { return e.matches(s, f) }) {
						return
					}
				}
				t.Errorf("This passes now. Move it to the written schedules, and delete its kind with the last one:\n%v", s)
			})
		}
	}
}

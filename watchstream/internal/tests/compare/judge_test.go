package compare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream"
)

// A harm is a way to do worse than stock.
type harm string

const (
	watchEnded  harm = "ended a watch that stock kept"
	watchSilent harm = "left a watch silent that stock kept"
	wrongEvents harm = "lost, repeated or reordered events"
	callFailed  harm = "failed a call that stock completes"
	staleWrite  harm = "let an old write land over a newer one"
	leaseLost   harm = "lost a lease that stock kept"
	moreWork    harm = "gave etcd more work"
	moreReading harm = "had etcd send more for its reads"
)

// A finding is one harm that one of our clients did.
type finding struct {
	client string
	harm   harm
	at     time.Duration
	err    error
	detail string
}

func (f finding) String() string {
	line := fmt.Sprintf("%8.2fs  %s %s: %s", f.at.Seconds(), f.client, f.harm, f.detail)
	if f.err != nil {
		line += ": " + f.err.Error()
	}
	return line
}

// A judge compares one of our clients with stock, after a schedule has been played.
type judge struct {
	*stage
	client   *client
	findings []finding
}

func (s *stage) verdict() []finding {
	var findings []finding
	history := s.history()
	for _, c := range s.ours {
		j := &judge{stage: s, client: c}
		for i, w := range c.watches {
			j.judgeEvents(w, history)
			j.judgeSurvival(w, s.stock.watches[i])
		}
		j.judgeCalls()
		j.judgeWrites()
		j.judgeLease()
		j.judgeWork()
		findings = append(findings, j.findings...)
	}
	return findings
}

func (j *judge) find(h harm, at time.Duration, err error, detail string) {
	j.findings = append(j.findings, finding{client: j.client.name, harm: h, at: at, err: err, detail: detail})
}

// history returns, in order, every lasting write that was acknowledged or that any watch delivered.
func (s *stage) history() []event {
	events := slices.Clone(s.operator.acknowledged)
	for _, c := range s.contestants() {
		for _, w := range c.watches {
			events = append(events, w.events...)
		}
	}
	events = slices.DeleteFunc(events, s.operator.rolledBack)
	slices.SortFunc(events, func(a, b event) int { return cmp.Compare(a.revision, b.revision) })
	return slices.Compact(events)
}

// judgeEvents holds whatever stock did: a watch delivers its part of history from the start, with no gap.
func (j *judge) judgeEvents(w *watch, history []event) {
	want := slices.DeleteFunc(slices.Clone(history), func(e event) bool { return !w.covers(e.key) })
	got := slices.DeleteFunc(slices.Clone(w.events), j.operator.rolledBack)
	same := 0
	for same < min(len(got), len(want)) && got[same] == want[same] {
		same++
	}
	f := finding{client: j.client.name, harm: wrongEvents, at: w.ended}
	switch {
	case same < len(got) && slices.Contains(got[:same], got[same]):
		f.detail = fmt.Sprintf("%v repeated %v", w.subject, got[same])
	case same < len(got) && !w.covers(got[same].key):
		f.detail = fmt.Sprintf("%v delivered %v, which is outside it", w.subject, got[same])
	case same < len(want) && (same < len(got) || w.complete):
		f.detail = fmt.Sprintf("%v skipped %v", w.subject, want[same])
	default:
		return
	}
	j.findings = append(j.findings, f)
}

func (j *judge) judgeSurvival(w, stock *watch) {
	switch {
	case w.complete || !stock.complete:
	case w.err == nil:
		j.find(watchSilent, w.ended, nil, w.String())
	default:
		if err := j.whyEnded(w); !j.isException(w, err) && !j.wasUnlucky(w, err) {
			j.find(watchEnded, w.ended, err, w.String())
		}
	}
}

// whyEnded makes up for a fault of the stock client in front of the proxy. When its stream fails, a watch
// with unread events loses the error, which the stream's other watches still get.
func (j *judge) whyEnded(w *watch) error {
	if j.client.name != throughProxy || !errors.Is(w.err, errClosedSilently) {
		return w.err
	}
	for _, other := range j.client.watches {
		if other.err != nil && !errors.Is(other.err, errClosedSilently) && !says(other.err, rpctypes.ErrCompacted) {
			return other.err
		}
	}
	return w.err
}

// isException reports whether the contract lets a watch end that stock keeps: after a minute with no member
// to serve it, or after a rollback. The third exception is for a full backlog budget, which no schedule nears.
func (j *judge) isException(w *watch, err error) bool {
	if errors.Is(err, errClosedSilently) {
		return false
	}
	rolledBack := j.schedule.does(restore) && says(err, watchstream.ErrClusterChanged)
	// The proxy reports a rollback as a compaction, and etcd's client drops the reason.
	if j.client.name == throughProxy && says(err, rpctypes.ErrCompacted) {
		rolledBack = j.schedule.has(func(s step) bool { return s.action == restore && s.at <= w.ended })
	}
	return rolledBack || j.schedule.longestOutage(w.ended) >= time.Minute
}

// wasUnlucky reports whether a watch ended in a way that stock escapes only by luck.
func (j *judge) wasUnlucky(w *watch, err error) bool {
	compacted := says(err, rpctypes.ErrCompacted)
	// When a stream is full, gRPC's windows decide whether its busy watchers are behind at a compaction.
	if compacted && w.covers(busyKey) && j.ledger.of(j.client).overtaken {
		return true
	}
	// After a broken connection, clients are on members of round robin's choosing, and other faults hit them unequally.
	faults := j.schedule.faults(w.ended)
	scattered := len(faults) > 1 && slices.ContainsFunc(faults, step.breaksConnections)
	return scattered && (compacted || isLoginError(err))
}

// judgeCalls blames us for an error that we made, and for any other that stock would have met on no member.
func (j *judge) judgeCalls() {
	for _, c := range j.client.calls {
		if c.err == nil {
			continue
		}
		unlucky := j.cutOff(c) || isConsensusError(c.err) || j.witnessFailedNear(c) || j.metTwoFaults(c)
		if j.madeByUs(c) || !unlucky {
			j.find(callFailed, c.ended, c.err, fmt.Sprintf("%s, begun at %.2fs", c.name, c.began.Seconds()))
		}
	}
}

// madeByUs reports whether a call was given up though etcd had not answered, its connection held and its time was not up.
func (j *judge) madeByUs(c call) bool {
	var fromEtcd rpctypes.EtcdError
	code := status.Code(c.err)
	return (code == codes.Unavailable || code == codes.Canceled) && !errors.As(c.err, &fromEtcd) && !j.cutOff(c)
}

// cutOff reports whether a member's connections were broken, or being refused, during the call.
func (j *judge) cutOff(c call) bool {
	// A member first hands over its leadership, and later needs an election before it listens.
	const slack = 3 * time.Second
	return j.schedule.has(func(s step) bool { return s.breaksConnections() && s.at <= c.ended && c.began <= s.end()+slack })
}

// metTwoFaults reports whether a call of New, which leaves calls to etcd's client, may have timed out on
// two members in turn. If its token expires while one holds it, round robin picks the next for the login
// and for the repeat. No witness shows that, since each has one member.
func (j *judge) metTwoFaults(c call) bool {
	met := make(map[role]bool)
	for _, fault := range j.schedule.faults(c.ended) {
		if fault.end() >= c.began {
			met[fault.on] = true
		}
	}
	return j.client.name == "New" && j.schedule.tokens != noTokens && errors.Is(c.err, context.DeadlineExceeded) && len(met) > 1
}

func (j *judge) witnessFailedNear(c call) bool {
	failedNear := func(other call) bool {
		return other.err != nil && other.began <= c.ended+callInterval && c.began <= other.ended+callInterval
	}
	return slices.ContainsFunc(j.witnesses, func(w *client) bool { return slices.ContainsFunc(w.calls, failedNear) })
}

// judgeWrites blames us only for writes that we gave up. One that times out can land late with stock too.
func (j *judge) judgeWrites() {
	for _, old := range j.client.calls {
		if old.key == "" || j.finalValues[old.key] != strconv.Itoa(old.wrote) || !j.madeByUs(old) {
			continue
		}
		overwritten := func(c call) bool { return c.key == old.key && c.wrote > old.wrote && c.err == nil }
		if slices.ContainsFunc(j.client.calls, overwritten) {
			j.find(staleWrite, old.ended, old.err, fmt.Sprintf("write %d of %s", old.wrote, old.key))
		}
	}
}

func (j *judge) judgeLease() {
	references := []*client{j.stock}
	if j.keepAliveNeededLuck() {
		references = append(references, j.witnesses...)
	}
	// Clients renew and expire leases on ticks of their own, so a lease that stock barely kept proves nothing.
	const margin = 1500 * time.Millisecond
	inDanger := func(c *client) bool { return c.lease.lost || c.lease.longestGap > leaseTTL-margin }
	if l := j.client.lease; l.lost && !slices.ContainsFunc(references, inDanger) {
		j.find(leaseLost, l.renewed+leaseTTL, nil, fmt.Sprintf("it was last renewed at %.2fs", l.renewed.Seconds()))
	}
}

// keepAliveNeededLuck reports whether stock opened another keep-alive stream, which round robin could have
// put on a member that would hold it up. A member that is down or has no leader refuses it at once, but not a login.
func (j *judge) keepAliveNeededLuck() bool {
	faults := j.schedule.faults(j.took)
	refusedAtOnce := j.schedule.tokens == noTokens && len(faults) == 1 && (faults[0].action == restart || faults[0].action == partition)
	return j.ledger.of(j.stock).keepAliveStreams > 1 && !refusedAtOnce
}

// What a client may cost etcd beyond the costliest stock client. A fault may move its streams away and back.
const (
	spareLogins       = 4
	loginsPerFault    = 4
	movesPerFault     = 2
	requestsPerSecond = 3
	// A watch that moves is created and cancelled, and twice if it catches up on a stream of its own.
	requestsPerMovedWatch = 4
	spareReadBytes        = 64 << 10
)

func (j *judge) judgeWork() {
	var stock work
	for _, c := range append([]*client{j.stock}, j.witnesses...) {
		w := j.ledger.of(c)
		stock.logins, stock.watchers = max(stock.logins, w.logins), max(stock.watchers, w.watchers)
		stock.requests, stock.readBytes = max(stock.requests, w.requests), max(stock.readBytes, w.readBytes)
		stock.turnedAway = max(stock.turnedAway, w.turnedAway)
	}
	check := func(h harm, what string, ours, stock, allowance int) {
		if ours > stock+allowance {
			j.find(h, j.took, nil, fmt.Sprintf("%d %s, against %d and an allowance of %d", ours, what, stock, allowance))
		}
	}
	ours, faults := j.ledger.of(j.client), len(j.schedule.faults(j.took))
	movedWatches := movesPerFault * faults * len(subjects)
	// Calls that find their token expired at the same moment each log in, so luck can multiply stock's logins too.
	check(moreWork, "logins", ours.logins, stock.logins, stock.logins+spareLogins+loginsPerFault*faults)
	check(moreWork, "watchers", ours.watchers, stock.watchers, movedWatches)
	// A watch learns only by trying that it cannot move yet. It has no reason to try twice for one compaction.
	check(moreWork, "watchers from a compacted revision", ours.turnedAway, stock.turnedAway, j.schedule.count(compact)*len(subjects))
	check(moreWork, "requests", ours.requests, stock.requests, requestsPerSecond*int(j.took.Seconds())+requestsPerMovedWatch*movedWatches)
	check(moreReading, "bytes", ours.readBytes, stock.readBytes, spareReadBytes)
}

// says compares by text, which is all that is left of an error that has come through the proxy.
func says(err error, anyOf ...error) bool {
	return err != nil && slices.ContainsFunc(anyOf, func(e error) bool { return strings.Contains(err.Error(), e.Error()) })
}

func isLoginError(err error) bool {
	return says(err, rpctypes.ErrAuthFailed, rpctypes.ErrInvalidAuthToken, rpctypes.ErrAuthOldRevision)
}

// isConsensusError reports whether etcd lost a request in an election, which can hit one call and spare the next.
func isConsensusError(err error) bool {
	return says(err, rpctypes.ErrTimeout, rpctypes.ErrLeaderChanged, rpctypes.ErrNoLeader, errProposalDropped)
}

// errProposalDropped is raft's, and reaches clients with no code of its own.
var errProposalDropped = errors.New("raft proposal dropped")

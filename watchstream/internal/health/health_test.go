package health

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const timeout = 2 * time.Second

// bench drives a Health whose members answer at once, or not at all.
type bench struct {
	*Health
	// answers has each member's answer to any check. One that is missing is silent.
	answers map[ID]Answer
	// quorumRevisions, while they last, are the revisions of the next quorum reads.
	quorumRevisions []int64
	// pastOutcomes, if any, are the outcomes of the next reads of the past. The last one repeats.
	pastOutcomes []Outcome

	listed  []string
	pending []Check
	route   Route
	orders  []Order
	dropped []ID
}

func well(cluster uint64, revision int64) Answer {
	return Answer{Outcome: Answered, ClusterID: cluster, Revision: revision, Took: time.Millisecond}
}

// newBench has a member that is well at each endpoint, and named after it.
func newBench(endpoints ...string) *bench {
	b := &bench{listed: endpoints, answers: make(map[ID]Answer)}
	b.Health = New(Config{Reach: AllCalls, Timeout: timeout, Rand: rand.New(rand.NewPCG(1, 2))})
	for _, endpoint := range endpoints {
		b.connect(ID(endpoint), endpoint)
	}
	return b
}

func (b *bench) connect(id ID, endpoint string) {
	b.answers[id] = well(1, 10)
	b.Connected(Conn{ID: id, Endpoint: endpoint})
}

func (b *bench) stream(on ID, dialect wire.Dialect) {
	b.Add(&Stream{Status: Status{Session: 1, Member: on, Open: true, Dialect: dialect, Head: 10, History: History{1, 10}}})
}

func (b *bench) step(elapsed time.Duration) {
	b.pending = slices.DeleteFunc(b.pending, func(c Check) bool {
		a, answers := b.answers[c.Member]
		if answers && c.Kind == Quorum && len(b.quorumRevisions) > 0 {
			a.Revision, b.quorumRevisions = b.quorumRevisions[0], b.quorumRevisions[1:]
		}
		if n := len(b.pastOutcomes); answers && c.Kind == Past && n > 0 {
			a.Outcome, b.pastOutcomes = b.pastOutcomes[0], b.pastOutcomes[min(1, n-1):]
		}
		if answers {
			b.Answer(c, a)
		}
		return answers
	})
	plan := b.Step(elapsed, b.listed)
	b.pending, b.orders, b.route = append(b.pending, plan.Checks...), append(b.orders, plan.Orders...), plan.Route
	for id := range plan.Drop {
		b.dropped = append(b.dropped, id)
	}
}

func (b *bench) run(d time.Duration) {
	for range d / b.Tick() {
		b.step(b.Tick())
		b.step(0)
	}
}

func (b *bench) ordered(a Action) bool {
	return slices.ContainsFunc(b.orders, func(o Order) bool { return o.Action == a })
}

func TestAMemberIsShunnedOnlyIfAnotherIsBetter(t *testing.T) {
	leaderless, slow := Answer{Outcome: NoLeader}, well(1, 10)
	slow.Took = 5 * timeout
	for name, test := range map[string]struct {
		answers map[ID]Answer
		want    Symptom // of "a"
	}{
		"silent beside one that is well":       {map[ID]Answer{"b": well(1, 10)}, Silent},
		"silent beside one with no leader":     {map[ID]Answer{"b": leaderless}, Silent},
		"silent beside one that is very slow":  {map[ID]Answer{"b": slow}, None},
		"silent beside a learner":              {map[ID]Answer{"b": {Outcome: IsLearner}}, None},
		"both silent":                          {map[ID]Answer{}, None},
		"no leader beside one that is well":    {map[ID]Answer{"a": leaderless, "b": well(1, 10)}, Leaderless},
		"no leader beside another cluster":     {map[ID]Answer{"a": leaderless, "b": well(2, 10)}, None},
		"neither has a leader":                 {map[ID]Answer{"a": leaderless, "b": leaderless}, None},
		"behind its own cluster":               {map[ID]Answer{"a": well(1, 10), "b": well(1, 11)}, Behind},
		"behind the revision of another's one": {map[ID]Answer{"a": well(1, 10), "b": well(2, 11)}, None},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench("a", "b")
			b.run(timeout)
			b.answers = test.answers
			b.run(5 * time.Second)
			require.Equal(t, test.want, b.route.Shunned["a"])
		})
	}
}

func TestOnlyLowQuorumReadsInARowEndAStream(t *testing.T) {
	for name, test := range map[string]struct {
		revisions []int64
		ends      bool
	}{
		"one":                    {[]int64{9}, false},
		"two with one between":   {[]int64{9, 10, 9}, false},
		"two in a row":           {[]int64{9, 9}, true},
		"two that give no proof": {[]int64{0, 0}, false},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBench("proxy")
			b.stream("proxy", wire.Foreign)
			b.quorumRevisions = test.revisions
			b.run(time.Minute)
			require.Empty(t, b.quorumRevisions)
			require.Equal(t, test.ends, b.ordered(End))
		})
	}
}

func TestTheTimeAllowedFollowsTheRoundTrip(t *testing.T) {
	for roundTrip, want := range map[time.Duration]Symptom{time.Millisecond: Silent, timeout: None} {
		b := newBench("a", "b")
		b.answers["a"] = Answer{Outcome: Answered, Took: roundTrip}
		b.run(timeout)
		delete(b.answers, "a")
		b.run(3 * timeout)
		require.Equal(t, want, b.route.Shunned["a"], roundTrip)
		b.run(3 * timeout)
		require.Equal(t, Silent, b.route.Shunned["a"], roundTrip)
	}
}

func TestChecksAreRarerOnlyWhileAnswersAreSlow(t *testing.T) {
	b := newBench("a")
	// gap gives the next answer, and returns how long the check after it takes to come.
	gap := func(took time.Duration) (gap time.Duration) {
		b.answers["a"] = Answer{Outcome: Answered, Took: took}
		for b.step(0); len(b.pending) == 0; gap += b.Tick() {
			b.step(b.Tick())
		}
		return gap
	}
	const quick, slow = time.Millisecond, timeout / 2
	gap(quick)
	gap(quick)
	require.LessOrEqual(t, gap(quick), timeout)
	require.LessOrEqual(t, gap(slow), timeout, "one slow answer may be chance")
	require.Greater(t, gap(slow), 4*timeout)
	require.LessOrEqual(t, gap(quick), timeout)
}

// A member that has yet to apply a login refuses its token.
func TestARefusalJustAfterALoginHidesNoLag(t *testing.T) {
	b := newBench("a", "b")
	b.answers["a"] = Answer{Outcome: Refused}
	b.run(timeout / 4)
	b.answers["a"] = well(1, 9)
	b.run(4 * timeout)
	require.Equal(t, Behind, b.route.Shunned["a"])
}

func TestAMemberThatKeepsRefusingTheTokenIsOnlyPinged(t *testing.T) {
	b := newBench("a")
	b.answers["a"] = Answer{Outcome: Refused}
	b.run(2 * timeout)
	delete(b.answers, "a")
	b.run(timeout)
	require.Len(t, b.pending, 1)
	require.Equal(t, Ping, b.pending[0].Kind)
}

func TestOfTwoWellConnectionsToAnEndpointOneIsDropped(t *testing.T) {
	for streamOn, want := range map[ID]ID{"a": "second", "second": "a"} {
		b := newBench("a")
		b.connect("second", "a")
		b.stream(streamOn, wire.Etcd)
		b.run(timeout)
		require.Equal(t, []ID{want}, b.dropped)
	}
}

func TestStreamsOnWellMembersStayWhereTheyAre(t *testing.T) {
	b := newBench("a", "b")
	b.stream("a", wire.Etcd)
	b.stream("b", wire.Etcd)
	b.run(5 * time.Minute)
	require.NotEmpty(t, b.route.Home)
	require.False(t, b.ordered(HandOver))
	require.False(t, b.ordered(Move))
}

func TestAFleetSpreadsToAMemberThatComesJustTooLateToBeChosen(t *testing.T) {
	const n = 100
	moved := 0
	for seed := range uint64(n) {
		b := newBench("a")
		b.Rand = rand.New(rand.NewPCG(seed, 0))
		b.stream("a", wire.Etcd)
		b.run(timeout / 2)
		b.connect("b", "b")
		b.run(9 * timeout)
		require.False(t, b.ordered(HandOver), "the member has yet to prove steady")
		if b.run(30 * timeout); b.ordered(HandOver) {
			moved++
		}
	}
	require.InDelta(t, n/2, moved, n/5)
}

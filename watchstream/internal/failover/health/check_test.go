package health_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
)

// pair is a client of two members, with a stream on the first. Checks are answered in a millisecond.
type pair struct {
	*health.Health
	in health.Input
	// answer returns false to leave a check in flight.
	answer func(health.Check) (health.Answer, bool)
	plan   health.Plan
}

func passes(health.Check) (health.Answer, bool) {
	return health.Answer{ClusterID: 1, Revision: 1, Took: time.Millisecond}, true
}

func newPair() *pair {
	p := &pair{Health: health.New(stallTimeout, rand.New(rand.NewPCG(1, 2))), answer: passes, in: health.Input{
		Endpoints: []string{"a", "b"},
		Conns:     []health.Conn{{ID: 1, Endpoint: "a"}, {ID: 2, Endpoint: "b"}},
		Streams:   []*health.Stream{{Status: route.Status{Connected: true}, Attempt: health.Attempt{Number: 1, Member: 1, Open: true}}},
	}}
	p.run(time.Second)
	return p
}

// run returns how many checks were sent.
func (p *pair) run(d time.Duration) (checks int) {
	for range d / time.Millisecond {
		p.Advance(time.Millisecond)
		for _, c := range p.plan.Checks {
			if a, ok := p.answer(c); ok {
				p.Answer(c, a)
			}
		}
		p.plan = p.Step(p.in)
		checks += len(p.plan.Checks)
	}
	return checks
}

func TestProbesThatFailAtOnceAreSpacedOut(t *testing.T) {
	p := newPair()
	p.answer = func(c health.Check) (health.Answer, bool) {
		return health.Answer{Failed: c.Member == 1, ClusterID: 1, Revision: 2, Took: time.Millisecond}, true
	}
	require.Less(t, p.run(10*time.Second), 20)
}

func TestAQuorumCheckInFlightBringsNoStormOfProbes(t *testing.T) {
	p := newPair()
	p.answer = func(c health.Check) (health.Answer, bool) {
		if c.Member == 1 {
			return health.Answer{Refusal: health.Leaderless}, true
		}
		a, _ := passes(c)
		return a, c.Kind == health.Probe
	}
	p.Doubt(1)
	p.Doubt(2)
	require.Less(t, p.run(time.Second), 10)
}

func TestAMemberThatIsDoubtedDuringAProbeIsSoonAvoided(t *testing.T) {
	p := newPair()
	probe := health.Check{Member: 1, Kind: health.Probe}
	for len(p.plan.Checks) == 0 || p.plan.Checks[0] != probe {
		p.run(time.Millisecond)
	}
	p.answer = func(c health.Check) (health.Answer, bool) {
		a, _ := passes(c)
		return a, c.Member == 2
	}
	p.Doubt(1)
	p.run(time.Millisecond)
	p.answer = func(c health.Check) (health.Answer, bool) {
		a, _ := passes(c)
		return a, c.Member == 2 || c.Kind == health.Probe
	}
	a, _ := passes(probe)
	p.Answer(probe, a)
	for range 5 {
		p.Heard(1) // its stream has events, so it gets no routine probe
		p.run(100 * time.Millisecond)
	}
	require.Equal(t, []health.ID{2}, p.plan.Route.Calls)
}

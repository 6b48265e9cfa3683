package scenario

import (
	"fmt"
	"time"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// stormLogins is the mean of logins per client at which a phase is given up. A
// fleet whose retries feed themselves may come back in a trickle that never ends.
const stormLogins = 10

// A phase is one part of a fleet's run while it is being measured.
type phase struct {
	*result.Phase
	fleet  *fleet
	before []int64 // each client's logins when it began
}

// beginPhase puts a new phase's figures in place, so that a run that ends early has them.
func (f *fleet) beginPhase(figures **result.Phase) *phase {
	*figures = new(result.Phase)
	p := &phase{Phase: *figures, fleet: f}
	for i := range f.clients {
		p.before = append(p.before, f.clients[i].logins.Load())
	}
	return p
}

func (p *phase) countLogins() {
	p.Logins = 0
	for i, before := range p.before {
		n := int(p.fleet.clients[i].logins.Load() - before)
		p.Logins, p.MostLogins = p.Logins+n, max(p.MostLogins, n)
	}
}

// awaitEvent waits until all watches have the latest write or the rest stand
// still, and records the time since began and how many are left.
func (p *phase) awaitEvent(name string, began time.Duration) error {
	err := p.wait(name, p.fleet.behind)
	p.Silent, p.Took = p.fleet.behind(), result.InMillis(p.fleet.rig.record.now()-began)
	return err
}

// settle lets the logins that the phase caused end, lest they count for the next.
func (p *phase) settle() error {
	if err := p.fleet.rig.hold("settling", calm); err != nil {
		return err
	}
	return p.wait("settling", func() int { return p.fleet.sum(loggingInOf) })
}

// wait returns when remaining is zero or has stopped falling for the hang timeout.
//
// Logins that share the processors all end late and together, and until then the
// fleet is slow rather than still. So time with a login under way is not counted,
// up to what the logins that are allowed would take.
func (p *phase) wait(name string, remaining func() int) error {
	f, r := p.fleet, p.fleet.rig
	total := remaining()
	lowest, excused := total, maxDropLogins*f.loginTime
	var still time.Duration
	var shown time.Time
	polled := time.Now()
	for left := total; left > 0 && still < r.Parameters.HangTimeout.Duration(); left = remaining() {
		switch {
		case left < lowest:
			lowest, still = left, 0
		case excused > 0 && f.sum(loggingInOf) > 0:
			excused -= time.Since(polled)
		default:
			still += awaitInterval
		}
		polled = time.Now()
		if p.countLogins(); p.Logins > stormLogins*len(f.clients) {
			return fault(fmt.Sprintf("The run was given up after %s logins in one phase, more than %d for each client.",
				result.Number(p.Logins), stormLogins))
		}
		if time.Since(shown) >= progressInterval {
			shown = time.Now()
			r.progress(result.Progress{Phase: phaseName(name, still), Done: total - left, Total: total})
		}
		if err := sleep(r.ctx, awaitInterval); err != nil {
			return err
		}
	}
	return nil
}

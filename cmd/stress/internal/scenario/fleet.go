package scenario

import (
	"context"
	"fmt"
	"math"
	"slices"

	"go.etcd.io/etcd/server/v3/embed"
	"golang.org/x/crypto/bcrypt"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest"
)

const (
	fleetMembers = 3
	// maxDropLogins is how often one client may log in to get over a drop.
	maxDropLogins = 2
	// maxIdleRate is the requests a second that an idle client may make.
	maxIdleRate = 1.5 + 0.5*(fleetMembers-1)
)

// costlyLogins undoes embedtest's cheap password hashes.
func costlyLogins(cfg *embed.Config) { cfg.BcryptCost = uint(bcrypt.DefaultCost) }

// runFleet runs no probes: a client that they kept busy would never be idle.
func runFleet(r *rig) error { return newFleet(r).run() }

func (f *fleet) run() error {
	for _, phase := range []func() error{f.open, f.idle, f.drop, f.partition} {
		if err := phase(); err != nil {
			return err
		}
	}
	return nil
}

// open ends with an event, so that every watch is known to work.
func (f *fleet) open() error {
	r := f.rig
	p, began := f.beginPhase(&f.figures.Open), r.record.now()
	defer p.countLogins()
	if err := f.connect(); err != nil {
		p.Took, p.Silent = result.InMillis(r.record.now()-began), len(f.clients)
		return err
	}
	f.loginTime = r.record.now() - began
	r.record.measure()
	if err := f.write(); err != nil {
		return err
	}
	if err := p.awaitEvent("first event", began); err != nil {
		return err
	}
	if p.Silent > 0 {
		return fault(fmt.Sprintf("%s never delivered a first event.", watches(p.Silent)))
	}
	return p.settle()
}

func (f *fleet) idle() error {
	r := f.rig
	p := f.beginPhase(&f.figures.Quiet)
	defer p.countLogins()
	r.record.mark("quiet")
	began, before := r.record.now(), f.sum(requestsOf)
	if err := r.hold("idling", r.Parameters.Duration.Duration()); err != nil {
		return err
	}
	requests, length := f.sum(requestsOf)-before, r.record.now()-began
	rate := math.Round(100*float64(requests)/float64(len(f.clients))/length.Seconds()) / 100
	p.Took, f.figures.IdleRate = result.InMillis(length), &rate
	if rate > maxIdleRate {
		r.breach(fmt.Sprintf("An idle client made %.2f requests a second, and the limit is %v.", rate, maxIdleRate))
	}
	return nil
}

func (f *fleet) drop() error {
	r := f.rig
	p := f.beginPhase(&f.figures.Drop)
	p.Hit = len(f.clients)
	defer func() {
		if p.countLogins(); p.MostLogins > maxDropLogins {
			r.breach(fmt.Sprintf("A client logged in %s times after the drop, and the limit is %d.", result.Number(p.MostLogins), maxDropLogins))
		}
	}()
	r.record.mark("drop")
	began := r.record.now()
	// The write is made before any client is back, or it would wait behind their logins.
	release := f.connections.dropAndHold()
	err := f.write()
	release()
	if err != nil {
		return err
	}
	if err := p.awaitEvent("reconnecting", began); err != nil {
		return err
	}
	if p.Silent > 0 {
		return fault(fmt.Sprintf("%s had not come back %v after the drop.", watches(p.Silent), p.Took))
	}
	return p.settle()
}

// partition lasts until every watch has left the member, or the rest stand still.
func (f *fleet) partition() error {
	r := f.rig
	victim, err := f.prepareVictim()
	if err != nil {
		return err
	}
	p := f.beginPhase(&f.figures.Partition)
	defer p.countLogins()
	p.Hit = f.servedBy(victim)
	r.record.mark("partition")
	began := r.record.now()
	victim.Partition()
	defer victim.Heal()
	if err := f.write(); err != nil {
		return err
	}
	if err := p.awaitEvent("partition", began); err != nil {
		return err
	}
	if p.Silent > 0 {
		r.breach(fmt.Sprintf("%s stayed silent for as long as the partition lasted (%v). The member served %s.",
			watches(p.Silent), p.Took, result.Number(p.Hit)))
	}
	r.record.mark("heal")
	victim.Heal()
	ctx, cancel := context.WithTimeout(r.ctx, r.timeout)
	defer cancel()
	if _, err := r.cluster.Leader(ctx); err != nil {
		return err
	}
	return p.settle()
}

// prepareVictim picks the member that serves the most watches, and takes the writes
// and the leadership away from it. Otherwise one run would pay for an election
// and the other not.
func (f *fleet) prepareVictim() (*embedtest.Member, error) {
	r, members := f.rig, f.rig.cluster.Members()
	slices.SortFunc(members, func(a, b *embedtest.Member) int { return f.servedBy(b) - f.servedBy(a) })
	victim, other := members[0], members[1]
	ctx, cancel := context.WithTimeout(r.ctx, r.timeout)
	defer cancel()
	leader, err := r.cluster.Leader(ctx)
	if err == nil && leader == victim {
		if err = victim.Server().MoveLeader(ctx, victim.ID(), other.ID()); err == nil {
			_, err = r.cluster.Leader(ctx)
		}
	}
	if err != nil {
		return nil, err
	}
	writer, err := r.cluster.NewClient(embedtest.Via(other.Endpoint()))
	if err != nil {
		return nil, err
	}
	r.writeVia(writer)
	return victim, nil
}

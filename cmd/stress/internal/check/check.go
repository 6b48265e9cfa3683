// Package check finds out whether watches work at each endpoint of a cluster.
//
// Each endpoint gets one new connection and plain gRPC calls, because a client that fails
// over would hide what is looked for. A check has four steps. All endpoints take each step at
// the same time, so that those which hang cost one wait between them.
//
//  1. Open: connect, log in, make a quorum read and open a watch.
//  2. Write a few keys, through one endpoint for all.
//  3. Follow: expect their events, then their history, then progress.
//  4. Conclude: remove the keys, and ask every endpoint where it stands. That tells why
//     an earlier step got no answer.
package check

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/target"
)

// A Checker checks one list of endpoints, any number of times but one at a time.
type Checker struct {
	Target target.Config
	// Prefix may hold other keys: each check writes under a random name below it.
	Prefix string
	// Cluster puts the members' client URLs in the place of the endpoints.
	Cluster     bool
	DialOptions []grpc.DialOption

	// members is the last list that could be had, and all that one check leaves to the next.
	members []string
}

// Run makes one check. It takes at most two dial timeouts and two command timeouts.
func (c *Checker) Run(ctx context.Context) result.Check {
	began := time.Now()
	dial, command := c.Target.DialTimeout, c.Target.CommandTimeout
	work, cancel := context.WithTimeout(ctx, dial+2*command)
	defer cancel()

	var found result.Check
	addresses := c.Target.Endpoints
	if c.Cluster {
		addresses = c.listMembers(work, &found)
	}
	all := c.newEndpoints(addresses)
	defer closeAll(all)
	prefix := c.Prefix + "check-" + rand.Text() + "/"

	each(work, max(dial, command), all, func(ctx context.Context, e *endpoint) { e.open(ctx, work, prefix) })
	ours := excludeStrangers(all)

	w := newWriter(ours, prefix, command)
	w.write(work)
	each(work, command, ours, func(ctx context.Context, e *endpoint) { e.follow(ctx, prefix, w.writes) })

	// The keys are removed after Ctrl-C too.
	var removal sync.WaitGroup
	removal.Go(func() { w.remove(context.WithoutCancel(ctx), dial) })
	conclude(ctx, dial, ours, w)
	removal.Wait()

	for _, e := range all {
		found.Endpoints = append(found.Endpoints, e.row())
	}
	w.report(&found)
	if found.Count(result.Skipped) == len(all) {
		found.Failures = append(found.Failures, "No watch could be checked, because every endpoint is a learner.")
	}
	found.Took = result.InMillis(time.Since(began))
	return found
}

// newEndpoints leaves out repetitions, which would give a metric two values.
func (c *Checker) newEndpoints(addresses []string) (all []*endpoint) {
	for _, address := range addresses {
		if !slices.ContainsFunc(all, func(e *endpoint) bool { return strings.EqualFold(e.address, address) }) {
			e := &endpoint{address: address, target: c.Target, dialOptions: c.DialOptions}
			e.target.Endpoints = []string{address}
			all = append(all, e)
		}
	}
	return all
}

// each takes one step at all endpoints, and waits for them.
func each(ctx context.Context, limit time.Duration, endpoints []*endpoint, step func(context.Context, *endpoint)) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var steps sync.WaitGroup
	for _, e := range endpoints {
		steps.Go(func() { step(ctx, e) })
	}
	steps.Wait()
}

func closeAll(endpoints []*endpoint) {
	for _, e := range endpoints {
		e.close()
	}
}

// excludeStrangers fails the endpoints of another cluster, and returns the rest. The cluster
// that is meant is the one of which most members answered, or else the one named first.
func excludeStrangers(all []*endpoint) (ours []*endpoint) {
	members := make(map[uint64][]uint64)
	for _, e := range all {
		if e.cluster != 0 && !slices.Contains(members[e.cluster], e.member) {
			members[e.cluster] = append(members[e.cluster], e.member)
		}
	}
	meant := all[0]
	for _, e := range all {
		if len(members[e.cluster]) > len(members[meant.cluster]) {
			meant = e
		}
	}
	for _, e := range all {
		if e.cluster == 0 || e.cluster == meant.cluster {
			ours = append(ours, e)
			continue
		}
		// This explains whatever else went wrong there, such as a login.
		e.failure = &failure{result.AnotherCluster, fmt.Sprintf(
			"belongs to another cluster: its cluster id is %x, and that of %s is %x", e.cluster, meant.address, meant.cluster)}
	}
	return ours
}

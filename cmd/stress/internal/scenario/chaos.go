package scenario

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
)

const (
	chaosMembers = 3
	// faultyWriteTimeout gives up on a write that a dying leader has dropped.
	faultyWriteTimeout = 500 * time.Millisecond
	// respite is the time between one fault's end and the next.
	respite = 500 * time.Millisecond
)

// A node is a member, the client's link to it, and a direct client for writes.
type node struct {
	member *embedtest.Member
	link   *embedtest.Link
	direct *clientv3.Client
}

// An injury is a kind of fault that one node can suffer, and its cure.
type injury struct {
	name    string
	longest time.Duration
	inflict func(node)
	cure    func(context.Context, node) error
}

// The silent faults may outlast the 5 s within which watchstream leaves a member.
var injuries = []injury{
	{"drop", 0, func(n node) { n.link.Drop() }, simply(func(node) {})},
	{"delay", 2 * time.Second, func(n node) { n.link.SetDelay(50 * time.Millisecond) }, simply(func(n node) { n.link.SetDelay(0) })},
	{"lag", 2 * time.Second, func(n node) { n.member.Lag(300 * time.Millisecond) }, simply(func(n node) { n.member.Lag(0) })},
	{"restart", time.Second, func(n node) { n.member.Stop() }, func(ctx context.Context, n node) error { return n.member.Restart(ctx) }},
	{"partition", 20 * time.Second, func(n node) { n.member.Partition() }, simply(func(n node) { n.member.Heal() })},
	{"blackhole", 20 * time.Second, func(n node) { n.link.Blackhole() }, simply(func(n node) { n.link.Heal() })},
}

func simply(cure func(node)) func(context.Context, node) error {
	return func(_ context.Context, n node) error {
		cure(n)
		return nil
	}
}

// A blow is one injury of one node, from one time into the faults until another.
type blow struct {
	injury int
	// offset counts from the node that serves the watches at the time. A fixed node
	// would hit one client and miss the other, by where each happened to connect.
	offset      int
	from, until time.Duration
}

// schedule depends on nothing but its arguments, so both clients meet the same faults.
func schedule(seed int, length time.Duration) []blow {
	random := rand.New(rand.NewPCG(uint64(seed), 0))
	var blows []blow
	for from := respite; from < length; {
		b := blow{injury: random.IntN(len(injuries)), from: from}
		if random.IntN(4) == 0 {
			b.offset = 1 + random.IntN(chaosMembers-1)
		}
		// Squaring makes most faults short, so that a run meets many.
		share := random.Float64()
		b.until = min(from+time.Duration(share*share*float64(injuries[b.injury].longest)), length)
		blows, from = append(blows, b), b.until+respite
	}
	return blows
}

func chaos(r *rig) error {
	var nodes []node
	var endpoints []string
	for _, member := range r.cluster.Members() {
		link, err := member.NewLink()
		if err != nil {
			return err
		}
		direct, err := r.cluster.NewClient(embedtest.Via(member.Endpoint()))
		if err != nil {
			return err
		}
		nodes, endpoints = append(nodes, node{member, link, direct}), append(endpoints, link.Endpoint())
	}
	if err := r.connect(endpoints); err != nil {
		return err
	}
	if err := r.startProbes(); err != nil {
		return err
	}
	if _, err := r.startChurn(); err != nil {
		return err
	}

	r.faulty.Store(true)
	began, length := r.record.now(), r.Parameters.Duration.Duration()
	for _, b := range schedule(r.Parameters.Seed, length) {
		if err := r.holdUntil("no fault", began, b.from, length); err != nil {
			return err
		}
		serving := max(slices.IndexFunc(nodes, func(n node) bool { return n.member.ID() == r.serving.Load() }), 0)
		victim := (serving + b.offset) % len(nodes)
		// The writes avoid the fault, so that the delays are the watches' own.
		r.writeVia(nodes[(victim+1)%len(nodes)].direct)
		in := injuries[b.injury]
		label := in.name
		if b.offset != 0 {
			label += " other"
		}
		r.record.mark(label)
		hold := func(until time.Duration) error { return r.holdUntil(label, began, until-began, length) }
		if err := r.suffer(in, nodes[victim], func() error { return r.endure(label, began+b.until, hold) }); err != nil {
			return err
		}
	}
	if err := r.holdUntil("no fault", began, length, length); err != nil {
		return err
	}
	if err := r.awaitHealth(nodes); err != nil {
		return err
	}
	r.faulty.Store(false)
	return r.hold("recovering", aftermath)
}

// suffer inflicts an injury on n, and cures it after meanwhile.
func (r *rig) suffer(in injury, n node, meanwhile func() error) error {
	err := r.inTime("the "+in.name+" did not begin", func(context.Context) error {
		in.inflict(n)
		return nil
	})
	if err != nil {
		return err
	}
	if err := meanwhile(); err != nil {
		return err
	}
	return r.inTime("the "+in.name+" did not end", func(ctx context.Context) error { return in.cure(ctx, n) })
}

// inTime gives f a deadline, and does not rely on f to keep it: etcd takes no
// context while it stops or starts.
func (r *rig) inTime(complaint string, f func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(r.ctx, r.timeout, fmt.Errorf("%s within %v", complaint, r.timeout))
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- f(ctx) }()
	select {
	case err := <-done:
		return cmp.Or(context.Cause(ctx), err)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// awaitHealth returns once every member answers a linearizable read. Only then is
// a silent client to blame for its silence.
func (r *rig) awaitHealth(nodes []node) error {
	deadline := time.Now().Add(r.timeout)
	for i := 0; i < len(nodes); {
		ctx, cancel := context.WithTimeout(r.ctx, faultyWriteTimeout)
		_, err := nodes[i].direct.Get(ctx, r.key(""))
		cancel()
		switch {
		case err == nil:
			i++
		case time.Now().After(deadline):
			return fmt.Errorf("member %d did not recover: %w", i, err)
		default:
			if err := sleep(r.ctx, awaitInterval); err != nil {
				return err
			}
		}
	}
	return nil
}

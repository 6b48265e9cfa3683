package embedtest

import (
	"context"
	"strings"
	"time"

	"google.golang.org/grpc"
)

type memberFaults struct {
	partitioned, muted, hung, storeHeld bool
	lag, forwardingDelay                time.Duration
}

// Partition cuts the member off from all its peers, in both directions. Its
// clients stay connected. If it led, [Cluster.Leader] waits for its successor.
func (m *Member) Partition() {
	m.faults.update(func(f *memberFaults) { f.partitioned = true })
}

// Hang is a [Member.Partition] in which peers' requests go unanswered rather than fail, as when the
// member's host dies. A follower that has passed it a lease renewal waits for its own timeout.
func (m *Member) Hang() {
	m.faults.update(func(f *memberFaults) { f.partitioned, f.hung = true, true })
}

// DelayForwarded adds roundTrip to each lease renewal that a follower passes on to this member. Zero
// ends it.
func (m *Member) DelayForwarded(roundTrip time.Duration) {
	m.faults.update(func(f *memberFaults) { f.forwardingDelay = roundTrip })
}

// Mute is a partition in one direction: the member hears its peers, and they do
// not hear it. A follower keeps its leader, but can pass no request on to it.
func (m *Member) Mute() {
	m.faults.update(func(f *memberFaults) { f.muted = true })
}

// HoldStore does to the member what a defragmentation does, until [Member.Heal].
// It applies no entry, and answers no call that needs its store. It still passes
// writes on to the leader, renews leases and answers health checks. A leader
// first hands over to another member if it can, and otherwise goes on applying.
func (m *Member) HoldStore() {
	m.handOver()
	m.faults.update(func(f *memberFaults) { f.storeHeld = true })
}

// Heal ends [Member.Partition], [Member.Hang], [Member.Mute] and [Member.HoldStore].
// The member then catches up by itself.
func (m *Member) Heal() {
	m.faults.update(func(f *memberFaults) { *f = memberFaults{lag: f.lag, forwardingDelay: f.forwardingDelay} })
}

// Lag delays the log entries that the member receives by d, so that it stays
// behind the cluster. Heartbeats are not delayed, so it keeps its leader for any
// d. A leader cannot lag, and first hands over to another member if it can.
// Zero or less ends the lag and releases what it held back.
func (m *Member) Lag(d time.Duration) {
	if d > 0 {
		m.handOver()
	}
	m.faults.update(func(f *memberFaults) { f.lag = max(d, 0) })
}

// isPartitioned reports whether the member's peers cannot hear it.
func (m *Member) isPartitioned() bool {
	f, _ := m.faults.get()
	return f.partitioned || f.muted
}

// reaches reports whether what m sends to peer arrives.
func (m *Member) reaches(peer *Member) bool {
	f, _ := peer.faults.get()
	return !m.isPartitioned() && !f.partitioned
}

// awaitReach waits until m reaches peer, or ctx ends.
func (m *Member) awaitReach(ctx context.Context, peer *Member) {
	for {
		_, ownChanged := m.faults.get()
		_, peerChanged := peer.faults.get()
		if m.reaches(peer) {
			return
		}
		select {
		case <-ownChanged:
		case <-peerChanged:
		case <-ctx.Done():
			return
		}
	}
}

func (m *Member) lagShape() (shape, <-chan struct{}) {
	f, changed := m.faults.get()
	return shape{delay: f.lag, held: f.storeHeld}, changed
}

func (m *Member) forwardingShape() (shape, <-chan struct{}) {
	f, changed := m.faults.get()
	return shape{delay: f.forwardingDelay, held: f.hung}, changed
}

// awaitStore is the interceptor that withholds answers while the store is held. Taking the
// store's own locks would do, but a wait for those stops the clock in virtual time.
func (m *Member) awaitStore(ctx context.Context, req any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	resp, err := handle(ctx, req)
	for needsStore(info.FullMethod) {
		f, changed := m.faults.get()
		if !f.storeHeld {
			break
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return resp, err
}

func needsStore(method string) bool {
	service, _, _ := strings.Cut(strings.TrimPrefix(method, "/etcdserverpb."), "/")
	return service == "KV" || service == "Auth" || service == "Maintenance"
}

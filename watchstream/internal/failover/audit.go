package failover

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// auditor looks for proof that the cluster has lost history that the client's streams have seen. A
// restore breaks every connection, so one audit serves all streams and all the connections that are up.
type auditor struct {
	monitor *monitor

	mu sync.Mutex
	// cleared is the newest connection that needs no audit.
	cleared health.ID
	// running is nil unless the auditor is making requests, and is closed when it has finished.
	running chan struct{}
	// hasWitnesses is set once the audit of a new connection has chosen them, until it ends.
	hasWitnesses bool
	baseline     baseline
	// unproven is the highest revision that was seen before an audit which depends on callers' tokens and
	// has yet to get an answer, or 0.
	unproven int64
	loss     loss
	// next is the earliest time for routine work, or zero before the first stream has connected.
	next  time.Time
	retry backoff.Backoff
}

// baseline is a lower bound on a cluster's raft index minus its revision. An entry makes at most one
// revision, so that difference never falls. A restore keeps the revision and starts the index again.
type baseline struct {
	// taken is set once there has been a try. clusterID is 0 if the server would not say.
	taken     bool
	clusterID uint64
	surplus   int64
}

// witness is a stream, with the history that it had before an audit's first request.
type witness struct {
	*seat
	wire.History
}

// witnesses returns the streams that have seen anything, the one with the highest revision first.
func (a *auditor) witnesses() (all []witness) {
	for _, s := range a.monitor.allSeats() {
		if h := s.stream.Status().History; h.ClusterID != 0 {
			all = append(all, witness{s, h})
		}
	}
	slices.SortFunc(all, func(a, b witness) int { return cmp.Compare(b.Revision, a.Revision) })
	return all
}

// await has c audited if it is new. It waits for that for a bounded time, after which the audit goes on
// by itself. A stream without a history has nothing to lose, and waits only so as not to be a witness.
func (a *auditor) await(ctx context.Context, c *connection, hasHistory bool) {
	ctx, cancel := context.WithTimeout(ctx, a.monitor.timeout)
	defer cancel()
	for done := a.begin(c, hasHistory); done != nil; done = a.begin(c, hasHistory) {
		select {
		case <-done:
		case <-ctx.Done():
			a.monitor.ring()
			return
		case <-c.ctx.Done():
			return
		case <-a.monitor.ctx.Done():
			return
		}
	}
}

// begin returns nil if there is nothing to wait for, and otherwise a channel after whose closing to ask again.
func (a *auditor) begin(c *connection, hasHistory bool) <-chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	if c.ID <= a.cleared || (a.hasWitnesses && !hasHistory) {
		return nil
	}
	if a.running == nil {
		a.run(func() { a.auditNew(c) })
	}
	return a.running
}

// run starts work, which is then the only one. mu must be held.
func (a *auditor) run(work func()) {
	done := make(chan struct{})
	a.running = done
	a.monitor.goroutines.Go(func() {
		work()
		a.locked(func() { a.running, a.hasWitnesses = nil, false })
		close(done)
	})
}

func (a *auditor) locked(f func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	f()
}

// auditNew keeps trying while c is up, since a restored cluster may have no leader for a while.
func (a *auditor) auditNew(c *connection) {
	newest := c.ID
	for _, up := range a.monitor.view.Load().conns {
		newest = max(newest, up.ID)
	}
	ctx, cancel := a.monitor.checkContext(c)
	defer cancel()
	witnesses := a.witnesses()
	borrowsTokens := slices.ContainsFunc(witnesses, witness.bringsToken)
	a.locked(func() {
		if a.hasWitnesses = true; borrowsTokens && a.baseline.clusterID != 0 {
			a.unproven = max(a.unproven, witnesses[0].Revision)
		}
	})
	for retry := (backoff.Backoff{First: a.monitor.timeout / 8, Limit: a.monitor.timeout}); len(witnesses) > 0; {
		err := a.audit(ctx, c, witnesses, true)
		if answered(err) {
			a.locked(a.startAfresh)
		}
		if !passing(err) {
			break
		}
		retry.Sleep(ctx)
		if v := a.monitor.view.Load(); ctx.Err() != nil || slices.Contains(v.Outdone, c.ID) {
			return // the streams go elsewhere, and are audited there
		}
		// A stream that has gone has nothing to lose, and etcd may hold its token for good.
		seats := a.monitor.allSeats()
		witnesses = slices.DeleteFunc(witnesses, func(w witness) bool { return !slices.Contains(seats, w.seat) })
	}
	a.locked(func() {
		if a.cleared = newest; a.unproven == 0 {
			a.startAfresh()
		}
	})
}

// answered reports false if an audit that ended with err could go better later, elsewhere or with another token.
func answered(err error) bool {
	return err == nil || (!passing(err) && !wire.StaleToken(rpctypes.Error(err)) && !wire.FromLearner(err))
}

// startAfresh forgets the baseline, which may be of a history that was lost without proof. Watches that
// begin from now on must not be ended on its account. mu must be held.
func (a *auditor) startAfresh() { a.baseline, a.unproven, a.next = baseline{}, 0, time.Time{} }

// step starts the routine work that is due: taking a baseline, and looking for a restore that broke no
// connection of ours because a proxy is in between.
func (a *auditor) step(seats []*seat, v *view) {
	var working, doubtful *connection
	for _, s := range seats {
		if r := &s.record; r.Connected && r.History.ClusterID != 0 && r.Advice.Trouble == nil {
			working = cmp.Or(working, v.conn(r.Member))
			if !r.Server.TrueRevisions || r.Head < r.Revision {
				doubtful = cmp.Or(doubtful, v.conn(r.Member))
			}
		}
	}
	timeout := a.monitor.timeout
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case working == nil || a.running != nil:
	case working.ID > a.cleared:
		a.run(func() { a.auditNew(working) })
	case a.next.IsZero(): // a short watch costs no baseline
		a.next, a.retry = time.Now().Add(timeout/2), backoff.Backoff{First: 10 * timeout, Limit: 30 * timeout}
	case time.Now().Before(a.next):
	case !a.baseline.taken:
		a.run(func() { a.routine(working, a.takeBaseline) })
	case doubtful != nil:
		a.run(func() {
			a.routine(doubtful, func(ctx context.Context, c *connection, w []witness) error { return a.audit(ctx, c, w, false) })
		})
	}
}

// routine backs off after an error, since etcd may log each refusal.
func (a *auditor) routine(c *connection, work func(context.Context, *connection, []witness) error) {
	ctx, cancel := a.monitor.checkContext(c)
	defer cancel()
	var err error
	if witnesses := a.witnesses(); len(witnesses) > 0 {
		err = work(ctx, c, witnesses)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if err != nil {
		a.next = time.Now().Add(a.retry.Next())
		return
	}
	a.next = time.Now().Add(5 * a.monitor.timeout)
	a.retry.Reset()
}

// takeBaseline reads the index first. The revision can only have grown since, which lowers the result.
func (a *auditor) takeBaseline(ctx context.Context, c *connection, witnesses []witness) error {
	ctx, cancel := context.WithTimeout(ctx, a.monitor.timeout)
	defer cancel()
	var read *pb.ResponseHeader
	status, err := witnesses[0].status(ctx, c)
	if err == nil {
		read, err = witnesses[0].read(ctx, c)
	}
	if passing(err) {
		return err
	}
	b := baseline{taken: true}
	if err == nil && sameMember(status.GetHeader(), read) && status.GetRaftAppliedIndex() > 0 {
		b.clusterID, b.surplus = read.GetClusterId(), int64(status.GetRaftAppliedIndex())-read.GetRevision()
	}
	a.locked(func() { a.baseline = b })
	return nil
}

func sameMember(a, b *pb.ResponseHeader) bool {
	return a.GetMemberId() != 0 && a.GetMemberId() == b.GetMemberId() && a.GetClusterId() == b.GetClusterId()
}

// audit tells the witnesses if their history is lost. It returns the error of a request that failed.
func (a *auditor) audit(ctx context.Context, c *connection, witnesses []witness, thorough bool) error {
	ctx, cancel := context.WithTimeout(ctx, a.monitor.timeout)
	defer cancel()
	p := inquiry{conn: c, witnesses: witnesses, thorough: thorough}
	a.locked(func() { p.baseline = a.baseline })
	err := confirm(func() error { return p.prove(ctx) })
	if !errors.Is(err, wire.ErrClusterChanged) {
		return err
	}
	status, _ := witnesses[0].status(ctx, c) // it only narrows the loss
	a.locked(func() { a.recordLoss(witnesses[0].Revision, p.present.GetRevision(), status, err) })
	tell(witnesses, p.present, err)
	return nil
}

func tell(witnesses []witness, present *pb.ResponseHeader, proof error) {
	for _, w := range witnesses {
		if w.ClusterID == present.GetClusterId() {
			w.stream.RolledBack(w.History, proof)
		}
	}
}

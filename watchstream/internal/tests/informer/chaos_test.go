package informer

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"iter"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// TestLoadUnderChaosEveryReportedRevisionEqualsEtcds applies each fault once, or
// for the real time in SOAK. SEED repeats a run's choice of faults and writes.
func TestLoadUnderChaosEveryReportedRevisionEqualsEtcds(t *testing.T) {
	if testing.Short() {
		t.Skip("chaos")
	}
	t.Parallel()
	seed, soak := chaosSettings(t)
	t.Logf("SEED=%d", seed)
	// The timer is made outside the bubble, so it follows the real clock.
	var soaking atomic.Bool
	soaking.Store(soak > 0)
	defer time.AfterFunc(soak, func() { soaking.Store(false) }).Stop()
	synctest.Test(t, func(t *testing.T) { runChaos(t, seed, soaking.Load) })
}

func runChaos(t *testing.T, seed uint64, goOn func() bool) {
	c := newChaos(t)
	// Far more often than the default, so that heartbeats meet the faults.
	c.config.Heartbeat = 100 * time.Millisecond
	watchdog := time.AfterFunc(patience, c.cancel)
	defer watchdog.Stop()

	load, stopLoad := context.WithCancel(c.ctx)
	var writers, observers sync.WaitGroup
	defer observers.Wait()
	defer writers.Wait()
	defer c.cancel()
	defer stopLoad()
	for i := range uint64(2) {
		writers.Go(func() { c.keepWriting(load, rand.New(rand.NewPCG(seed, i+1))) })
	}
	observers.Go(c.recordEtcd)

	var endpoints []string
	for _, link := range c.links {
		endpoints = append(endpoints, link.Endpoint())
	}
	smallPages, tinyBacklog := c.config, c.config
	smallPages.MaxPage, tinyBacklog.Backlog = 7, 1
	subjects := []*subject{
		{name: "watchstream", Informer: c.startConfigured(c.client(ours, embedtest.Via(endpoints...)), smallPages)},
		{name: "stock", Informer: c.start(c.client(stock, embedtest.Via(endpoints...)))},
		{name: "one member, tiny backlog", Informer: c.startConfigured(c.client(ours, embedtest.Via(endpoints[0])), tinyBacklog)},
	}
	for _, s := range subjects {
		observers.Go(func() { c.keepSubscribing(s) })
		observers.Go(func() { c.keepReading(s) })
		c.until("the first update", func() bool { return s.diffs.Load() > 0 })
	}

	rng, faults, applied := rand.New(rand.NewPCG(seed, 0)), c.faults(), 0
	for applied == 0 || goOn() && !t.Failed() {
		for _, i := range rng.Perm(len(faults)) {
			faults[i](rng.IntN(len(c.links)))
			c.awaitWrites()
			applied++
			watchdog.Reset(patience)
		}
	}
	stopLoad()
	writers.Wait()

	last := c.commit(c.ctx, new(int), put("last", ""))
	for _, s := range subjects {
		c.until(s.name+" has delivered the last write", func() bool { return s.delivered.Load() >= last || t.Failed() })
		s.Stop()
		t.Logf("%s: %d updates, of which %d differences; %d consistent reads", s.name, s.updates.Load(), s.diffs.Load(), s.reads.Load())
		require.Greater(t, s.diffs.Load(), int64(1), "%s never had to list again", s.name)
	}
	newest := c.ledger.newest()
	c.until("etcd was read at every reported revision", func() bool { return c.recorded.Load() >= newest })
	t.Logf("%d faults, %d revisions", applied, newest)
}

func chaosSettings(t *testing.T) (seed uint64, soak time.Duration) {
	var err error
	seed = rand.Uint64()
	if s := os.Getenv("SEED"); s != "" {
		seed, err = strconv.ParseUint(s, 10, 64)
		require.NoError(t, err, "SEED must be a whole number")
	}
	if s := os.Getenv("SOAK"); s != "" {
		soak, err = time.ParseDuration(s)
		require.NoError(t, err, "SOAK must be a duration such as 10m")
	}
	return seed, soak
}

// A ledger holds the first claim about each revision, and checks later claims
// against it. etcd makes a claim about every revision, sooner or later.
type ledger struct {
	mu     sync.Mutex
	claims map[int64]claim
}

type claim struct {
	by     string
	digest uint64
}

func (l *ledger) check(by string, revision int64, keys iter.Seq[informer.KeyValue]) error {
	h := fnv.New64a()
	for kv := range keys {
		_, _ = fmt.Fprintln(h, kv)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	first, ok := l.claims[revision]
	if !ok {
		l.claims[revision] = claim{by, h.Sum64()}
	} else if first.digest != h.Sum64() {
		return fmt.Errorf("at revision %d, %s disagrees with %s: it has %v", revision, by, first.by, slices.Collect(keys))
	}
	return nil
}

func (l *ledger) newest() (newest int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for revision := range l.claims {
		newest = max(newest, revision)
	}
	return newest
}

type subject struct {
	*informer.Informer
	name                             string
	delivered, updates, diffs, reads atomic.Int64
}

type chaos struct {
	*fixture
	cancel context.CancelFunc
	links  []*embedtest.Link
	direct []*clientv3.Client // one for each member, past its link
	ledger ledger

	acknowledged atomic.Int64 // a revision whose write has finished
	recorded     atomic.Int64 // etcd has been read at every revision up to this
}

func newChaos(t *testing.T) *chaos {
	c := &chaos{fixture: newFixture(t, embedtest.Start(t, embedtest.WithMembers(3))), ledger: ledger{claims: map[int64]claim{}}}
	c.ctx, c.cancel = context.WithCancel(t.Context())
	for i, m := range c.cluster.Members() {
		link, err := m.NewLink()
		require.NoError(t, err)
		c.links, c.direct = append(c.links, link), append(c.direct, c.via(stock, i))
	}
	return c
}

// faults each take a member, and leave the cluster whole again.
func (c *chaos) faults() []func(member int) {
	return []func(int){
		func(i int) {
			c.cluster.Member(i).Stop()
			c.awaitWrites()
			require.NoError(c, c.cluster.Member(i).Restart(c.ctx))
		},
		func(i int) {
			c.cluster.Member(i).Partition()
			c.awaitWrites()
			c.compact()
			c.cluster.Member(i).Heal()
		},
		func(i int) {
			c.cluster.Member(i).Lag(30 * time.Millisecond)
			c.awaitWrites()
			c.cluster.Member(i).Lag(0)
		},
		func(i int) { c.links[i].Drop() },
		func(int) { c.compact() },
		func(int) { // No informer can get past this one without a list.
			for _, link := range c.links {
				link.Blackhole()
			}
			c.awaitWrites()
			compacted := c.compact()
			c.until("every member has compacted", func() bool {
				return !slices.ContainsFunc(c.cluster.Members(), func(m *embedtest.Member) bool {
					return m.Server().KV().FirstRev() < compacted
				})
			})
			for _, link := range c.links {
				link.Drop()
				link.Heal()
			}
		},
	}
}

func (c *chaos) awaitWrites() {
	target := c.acknowledged.Load() + 15
	c.until("writes go on", func() bool { return c.acknowledged.Load() >= target })
}

// compact discards only history that has been recorded.
func (c *chaos) compact() int64 {
	revision := c.acknowledged.Load()
	c.until("etcd is recorded", func() bool { return c.recorded.Load() >= revision })
	var member int
	c.onAnyMember(c.ctx, &member, func(ctx context.Context, cli *clientv3.Client) error {
		if _, err := cli.Compact(ctx, revision); !errors.Is(err, rpctypes.ErrCompacted) {
			return err
		}
		return nil
	})
	return revision
}

// onAnyMember tries the members in turn until one succeeds or ctx ends, and
// leaves that one in member for the next call.
func (c *chaos) onAnyMember(ctx context.Context, member *int, try func(context.Context, *clientv3.Client) error) {
	for ; ctx.Err() == nil; pace() {
		attempt, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), 250*time.Millisecond)
		err := try(attempt, c.direct[*member])
		cancel()
		if err == nil {
			return
		}
		*member = (*member + 1) % len(c.direct)
	}
}

// pace limits the load. Nothing depends on its length.
func pace() { time.Sleep(20 * time.Millisecond) }

func (c *chaos) commit(ctx context.Context, member *int, ops ...clientv3.Op) (revision int64) {
	c.onAnyMember(ctx, member, func(ctx context.Context, cli *clientv3.Client) error {
		resp, err := cli.Txn(ctx).Then(ops...).Commit()
		if err == nil {
			revision = resp.Header.Revision
		}
		return err
	})
	for seen := c.acknowledged.Load(); seen < revision; seen = c.acknowledged.Load() {
		c.acknowledged.CompareAndSwap(seen, revision)
	}
	return revision
}

func (c *chaos) keepWriting(ctx context.Context, rng *rand.Rand) {
	for member := rng.IntN(len(c.direct)); ctx.Err() == nil; pace() {
		var ops []clientv3.Op
		switch n := rng.IntN(20); {
		case n == 0:
			ops = append(ops, clientv3.OpDelete(prefix+"1", clientv3.WithPrefix()))
		case n < 6:
			ops = append(ops, elsewhere)
		default:
			for _, key := range rng.Perm(24)[:1+rng.IntN(4)] {
				if name := fmt.Sprint(key); rng.IntN(3) == 0 {
					ops = append(ops, del(name))
				} else {
					ops = append(ops, put(name, fmt.Sprint(rng.Uint32())))
				}
			}
		}
		c.commit(ctx, &member, ops...)
	}
}

// recordEtcd reads every revision. Any member that has one has the truth about it.
func (c *chaos) recordEtcd() {
	for revision, member := int64(1), 0; c.ctx.Err() == nil; revision++ {
		c.onAnyMember(c.ctx, &member, func(ctx context.Context, cli *clientv3.Client) error {
			resp, err := cli.Get(ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(revision), clientv3.WithSerializable())
			if err == nil {
				assert.NoError(c, c.ledger.check("etcd", revision, slices.Values(keysOf(resp))))
				c.recorded.Store(revision)
			}
			return err
		})
	}
}

func (c *chaos) ended(err error) bool {
	if err != nil && c.ctx.Err() == nil {
		assert.Equal(c, informer.ErrStopped, err)
	}
	return err != nil
}

func (c *chaos) keepSubscribing(s *subject) {
	replayed := replica{}
	for u, err := range s.Updates(c.ctx, informer.WithResync(100*time.Millisecond)) {
		if c.ended(err) || !assert.NoError(c, replayed.replay(u), s.name) ||
			!assert.NoError(c, c.ledger.check(s.name, u.Snapshot.Revision(), u.Snapshot.All())) ||
			!assert.GreaterOrEqual(c, u.Snapshot.Revision(), s.delivered.Load(), "%s went back", s.name) {
			return
		}
		s.delivered.Store(u.Snapshot.Revision())
		s.updates.Add(1)
		if u.Diff {
			s.diffs.Add(1)
		}
	}
}

func (c *chaos) keepReading(s *subject) {
	for floor := int64(0); ; pace() {
		for _, opts := range [][]informer.ReadOption{{informer.Stale()}, nil} {
			if opts == nil {
				floor = max(floor, c.acknowledged.Load())
			}
			snapshot, err := s.Snapshot(c.ctx, opts...)
			if c.ended(err) || !assert.NoError(c, c.ledger.check(s.name, snapshot.Revision(), snapshot.All())) ||
				!assert.GreaterOrEqual(c, snapshot.Revision(), floor, "a read of %s lacks a write", s.name) {
				return
			}
			floor = snapshot.Revision()
		}
		s.reads.Add(1)
	}
}

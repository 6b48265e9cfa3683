package contract

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/embedtest/history"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

const (
	chaosPrefix = "/chaos/"
	chaosKeys   = 20
	shortChaos  = 25 * time.Second
	// A run must be this long before its memory has settled enough to be judged.
	settledChaos = 5 * time.Minute
)

// TestLoadChaos runs writers, watch churn, twins, slow consumers and cancel storms on three
// members, under restarts, partitions, dead links and compaction. $SOAK sets how long,
// and $SEED which faults come in which order.
func TestLoadChaos(t *testing.T) {
	underLoad(t)
	runChaos(t, func(c *chaos, endpoints []string) {
		_, w := connect(t, c.cluster, via(endpoints...), restless...)
		c.watcher, c.stats = w, w.Stats
	})
}

// restless has small limits, so that a short run has pauses and moves too.
var restless = []watchstream.Option{
	watchstream.WithBacklogBudget(64 * kib), watchstream.WithSharedPrefix(chaosPrefix + "1"),
	watchstream.WithStallTimeout(1200 * time.Millisecond), watchstream.WithCursorRefresh(500 * time.Millisecond),
}

// runChaos has reach make the Watcher, given the links to the members.
func runChaos(t *testing.T, reach func(c *chaos, endpoints []string)) {
	duration, seed := shortChaos, uint64(1)
	var err error
	if env := os.Getenv("SOAK"); env != "" {
		duration, err = time.ParseDuration(env)
		require.NoError(t, err, "SOAK")
	}
	if env := os.Getenv("SEED"); env != "" {
		seed, err = strconv.ParseUint(env, 10, 64)
		require.NoError(t, err, "SEED")
	}
	t.Logf("SEED=%d SOAK=%v", seed, duration)

	c := newChaos(t, seed, reach)
	load, stopLoad := context.WithCancel(t.Context())
	watching, stopWatching := context.WithCancel(t.Context())
	defer c.watchers.Wait()
	defer stopWatching()
	defer c.workers.Wait()
	defer stopLoad()
	for i := range 3 {
		c.work(load, func(rng *rand.Rand) { c.write(load, rng, c.writers[i]) })
	}
	for range 8 {
		c.work(load, func(rng *rand.Rand) { c.churn(load, rng) })
	}
	c.work(load, func(*rand.Rand) { c.requestProgress(load) })
	for i := range 12 {
		c.watchers.Go(func() { c.follow(watching, i) })
	}

	var samples []usage
	for rng, end := c.rng(), time.Now().Add(duration); time.Now().Before(end); {
		for _, i := range rng.Perm(len(c.faults)) {
			if time.Now().Before(end) {
				c.faults[i](c, rng)
				c.compact()
			}
		}
		samples = append(samples, usage{liveHeap(), runtime.NumGoroutine()})
		require.NoError(t, c.history.Report().Err())
	}
	stopLoad()
	c.workers.Wait()
	require.NoError(t, c.history.Wait(bounded(t)))

	report, stats := c.history.Report(), c.stats()
	t.Logf("%d watches, %d events (%d unverified), %d ended by compaction; %+v",
		report.Watches, report.Events, report.Unverified, c.compacted.Load(), stats)
	require.Greater(t, report.Events, 10*report.Unverified)
	require.Positive(t, stats.Reconnects)
	require.Positive(t, stats.CancelsCoalesced)

	stopWatching()
	c.watchers.Wait()
	if _, ours := c.watcher.(*watchstream.Watcher); !ours {
		_ = c.watcher.Close() // the stock one never cancels a watch whose context ended while it was opening
	}
	require.NoError(t, c.cluster.WaitWatchers(bounded(t), 0))
	if duration >= settledChaos {
		requireFlat(t, samples)
	}
}

type usage struct {
	heap       int64
	goroutines int
}

// requireFlat compares the second quarter of the run with the last.
func requireFlat(t *testing.T, samples []usage) {
	median := func(quarter int) usage {
		var heaps []int64
		var goroutines []int
		for _, s := range samples[quarter*len(samples)/4 : (quarter+1)*len(samples)/4] {
			heaps, goroutines = append(heaps, s.heap), append(goroutines, s.goroutines)
		}
		slices.Sort(heaps)
		slices.Sort(goroutines)
		return usage{heaps[len(heaps)/2], goroutines[len(goroutines)/2]}
	}
	for quarter := range 4 {
		t.Logf("quarter %d: %d MiB of heap, %d goroutines", quarter+1, median(quarter).heap/mib, median(quarter).goroutines)
	}
	early, late := median(1), median(3)
	require.Less(t, late.heap, early.heap*5/4)
	require.Less(t, late.goroutines, early.goroutines*5/4)
}

type chaos struct {
	t         *testing.T
	seed      uint64
	streams   uint64 // of random numbers
	cluster   *embedtest.Cluster
	links     []*embedtest.Link
	history   *history.History
	writers   []clientv3.KV // one for each member
	faults    []func(*chaos, *rand.Rand)
	stormSize int
	watcher   clientv3.Watcher
	// stats are those of the Watcher that talks to the members.
	stats func() watchstream.Stats

	workers, watchers   sync.WaitGroup
	revision, compacted atomic.Int64
	nextCompaction      int64
}

func newChaos(t *testing.T, seed uint64, reach func(*chaos, []string)) *chaos {
	c := &chaos{t: t, seed: seed, faults: slices.Clone(faults), stormSize: 2000}
	c.cluster = embedtest.Start(t, embedtest.WithMembers(3), embedtest.WithConfig(func(cfg *embed.Config) {
		cfg.SnapshotCount, cfg.SnapshotCatchUpEntries = 1000, 1000 // so that the log is not what grows
		cfg.WatchProgressNotifyInterval = time.Second
	}))
	var err error
	c.history, err = history.New(bounded(t), c.cluster.Client(), chaosPrefix, history.WithStrictHeaders())
	require.NoError(t, err)
	var endpoints []string
	for _, m := range c.cluster.Members() {
		link := newLink(t, m.Endpoint())
		writer, err := c.cluster.NewClient(embedtest.Via(m.Endpoint()))
		require.NoError(t, err)
		c.links, c.writers = append(c.links, link), append(c.writers, c.history.KV(writer))
		endpoints = append(endpoints, link.Endpoint())
	}
	reach(c, endpoints)
	return c
}

func (c *chaos) rng() *rand.Rand {
	c.streams++
	return rand.New(rand.NewPCG(c.seed, c.streams))
}

func (c *chaos) work(ctx context.Context, step func(*rand.Rand)) {
	rng := c.rng()
	c.workers.Go(func() {
		for ctx.Err() == nil {
			step(rng)
		}
	})
}

func chaosKey(n int) string { return fmt.Sprintf("%s%02d", chaosPrefix, n%chaosKeys) }

func (c *chaos) write(ctx context.Context, rng *rand.Rand, kv clientv3.KV) {
	time.Sleep(10 * time.Millisecond)
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	var ops []clientv3.Op
	for _, n := range rng.Perm(chaosKeys)[:1+rng.IntN(3)] {
		if rng.IntN(4) == 0 {
			ops = append(ops, clientv3.OpDelete(chaosKey(n)))
		} else {
			ops = append(ops, clientv3.OpPut(chaosKey(n), fmt.Sprint(rng.Uint64(), strings.Repeat("v", 200))))
		}
	}
	// The history finds out what became of a write that failed.
	if resp, err := kv.Txn(ctx).Then(ops...).Commit(); err == nil {
		c.revision.Store(resp.Header.Revision)
	}
}

// finished takes the error that ended a watch. Only compaction may.
func (c *chaos) finished(err error) {
	if errors.Is(err, rpctypes.ErrCompacted) {
		c.compacted.Add(1)
	} else if err != nil {
		c.t.Errorf("a watch ended with %v", err)
	}
}

// churn runs one short watch, of a kind that often has a twin, or lies inside another.
func (c *chaos) churn(ctx context.Context, rng *rand.Rand) {
	ctx, cancel := context.WithTimeout(withTenant(ctx, rng.IntN(4)), time.Duration(rng.IntN(400))*time.Millisecond)
	defer cancel()
	first := 8 + rng.IntN(4) // on both sides of the start of the shared prefix
	key, opts := chaosKey(first), []clientv3.OpOption(nil)
	switch rng.IntN(3) {
	case 0:
		key, opts = chaosPrefix, append(opts, clientv3.WithPrefix())
	case 1:
		opts = append(opts, clientv3.WithRange(chaosKey(first+1+rng.IntN(6))))
	}
	opts = append(opts, [][]clientv3.OpOption{
		nil, nil, nil, {clientv3.WithFilterPut()}, {clientv3.WithProgressNotify()}, {clientv3.WithCreatedNotify()},
		{clientv3.WithPrevKV()},
	}[rng.IntN(7)]...)
	if rng.IntN(2) == 0 {
		opts = append(opts, clientv3.WithRev(max(1, c.revision.Load()+5-rng.Int64N(50))))
	}
	c.finished(c.history.Watch(ctx, c.watcher, key, opts...).Drain())
}

// follow keeps one long watch open. Every fourth stops reading now and then.
func (c *chaos) follow(ctx context.Context, n int) {
	for ctx.Err() == nil {
		key, opts := chaosKey(n%2), []clientv3.OpOption(nil)
		if n < 8 {
			key, opts = chaosPrefix, append(opts, clientv3.WithPrefix())
		}
		w := c.history.Watch(withTenant(ctx, n%3), c.watcher, key, opts...)
		responses := 0
		for resp := range w.Chan() {
			w.Record(resp)
			c.finished(resp.Err())
			if responses++; n%4 == 0 && responses%300 == 0 {
				time.Sleep(time.Second)
			}
		}
	}
}

func (c *chaos) requestProgress(ctx context.Context) {
	time.Sleep(200 * time.Millisecond)
	_ = c.watcher.RequestProgress(withTenant(ctx, 0)) // it fails once ctx has ended
}

// compact drops the history up to where the last call found it.
func (c *chaos) compact() {
	rev := c.nextCompaction
	c.nextCompaction = c.revision.Load()
	ctx, cancel := context.WithTimeout(c.t.Context(), 5*time.Second)
	defer cancel()
	if rev == 0 || c.history.Sync(ctx) != nil {
		return
	}
	if _, err := c.history.KV(c.cluster.Client()).Compact(ctx, rev); err == nil {
		c.history.Forget(rev)
	}
}

// outage is long enough, more often than not, for a stream to be moved.
func outage(rng *rand.Rand) { time.Sleep(time.Duration(1500+rng.IntN(2500)) * time.Millisecond) }

// Each fault is over when it returns.
var faults = []func(*chaos, *rand.Rand){
	func(c *chaos, rng *rand.Rand) {
		m := c.cluster.Member(rng.IntN(3))
		m.Stop()
		outage(rng)
		require.NoError(c.t, m.Restart(bounded(c.t)))
	},
	func(c *chaos, rng *rand.Rand) {
		m := c.cluster.Member(rng.IntN(3))
		m.Partition()
		outage(rng)
		m.Heal()
	},
	func(c *chaos, rng *rand.Rand) {
		m := c.cluster.Member(rng.IntN(3))
		m.Lag(2 * time.Second)
		outage(rng)
		m.Lag(0)
	},
	func(c *chaos, rng *rand.Rand) {
		link := c.links[rng.IntN(3)]
		link.Blackhole()
		outage(rng)
		link.Heal()
	},
	func(c *chaos, rng *rand.Rand) {
		for range 10 {
			c.links[rng.IntN(3)].Drop()
			time.Sleep(time.Duration(rng.IntN(300)) * time.Millisecond)
		}
	},
	func(c *chaos, _ *rand.Rand) { // a storm
		ctx, kill := context.WithTimeout(withTenant(c.t.Context(), 0), patience)
		defer kill()
		inParallel(c.stormSize, func(i int) {
			key := chaosKey(i)
			if i%4 != 0 {
				key += strconv.Itoa(i)
			}
			w := c.history.Watch(ctx, c.watcher, key)
			c.watchers.Go(func() { c.finished(w.Drain()) })
		})
		require.NoError(c.t, ctx.Err())
	},
}

// TestLoadChaosThroughWatchproxy adds drains and crashes of the proxy, and faults on the way to it.
func TestLoadChaosThroughWatchproxy(t *testing.T) {
	underLoad(t)
	if os.Getenv("WATCHPROXY") == "" {
		t.Skip("see make test-proxy")
	}
	for _, who := range []maker{byStock, byNew} {
		t.Run(string(who), func(t *testing.T) {
			runChaos(t, func(c *chaos, endpoints []string) {
				front := proxy.Start(t, endpoints, serve.ProxyConfig{}, restless...)
				link := newLink(t, front.Endpoint)
				cli, err := c.cluster.NewClient(via(link.Endpoint())...)
				require.NoError(t, err)
				if who == byNew {
					install(t, cli, restless...)
				} else {
					c.stormSize = 200 // it opens one watch per round trip
				}
				var earlier watchstream.Stats // of the proxies that have been replaced
				c.watcher, c.stats = cli.Watcher, func() watchstream.Stats {
					s := front.Watcher.Stats()
					s.Reconnects += earlier.Reconnects
					s.CancelsCoalesced += earlier.CancelsCoalesced
					return s
				}
				c.faults = append(c.faults, func(c *chaos, rng *rand.Rand) {
					for _, drain := range []time.Duration{patience, 0} {
						ctx, cancel := context.WithTimeout(t.Context(), drain)
						earlier = c.stats()
						front.Restart(ctx, func() { time.Sleep(time.Duration(rng.IntN(500)) * time.Millisecond) })
						cancel()
						time.Sleep(time.Second)
					}
				}, func(_ *chaos, rng *rand.Rand) {
					link.Blackhole()
					outage(rng)
					link.Heal()
				})
			})
		})
	}
}

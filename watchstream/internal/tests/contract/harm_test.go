package contract

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// The tests here show that we do no harm that the stock client does not.

// keepWriting puts the keys in turn into the store of a lone member, with a pause after each, until the test ends.
func keepWriting(t *testing.T, c *embedtest.Cluster, pause time.Duration, keys ...string) {
	var writer sync.WaitGroup
	t.Cleanup(writer.Wait)
	writer.Go(func() {
		for i := 0; t.Context().Err() == nil; i++ {
			fillStore(c, keys[i%len(keys)], 1, 0)
			time.Sleep(pause)
		}
	})
}

// Compacting and then defragmenting is etcd's routine maintenance.
func TestAQuietWatchOutlivesACompactionAndADefragmentation(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		var sent meter
		ch := m.client(t, configOf(c, sent.option)).Watch(t.Context(), "/quiet")
		time.Sleep(time.Second)
		serving := c.Member(slices.Index(c.Endpoints(), sent.latest(t, "Watch")))
		for range 3 {
			put(t, c.Client(), "/other", "")
		}
		compact(t, c)
		serving.HoldStore()
		time.Sleep(4500 * time.Millisecond)
		serving.Heal()
		expect(t, ch, put(t, c.Client(), "/quiet", ""))
	})
}

// Auto-sync does this where members advertise URLs that the client cannot reach.
func TestStreamsThatWorkAreKeptWhileNoNewEndpointDoes(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		c, unreachable := embedtest.Start(t), embedtest.Start(t).Member(0)
		unreachable.Stop()
		watching, leasing, key := m.client(t, configOf(c)), m.client(t, configOf(c)), "/"+string(m)
		ch := watching.Watch(t.Context(), key)
		session, err := concurrency.NewSession(leasing, concurrency.WithTTL(3))
		require.NoError(t, err)
		time.Sleep(time.Second)
		watching.SetEndpoints(unreachable.Endpoint())
		leasing.SetEndpoints(unreachable.Endpoint())
		time.Sleep(10 * stallTimeout)
		assert.NoError(t, session.Ctx().Err(), "the session was lost")
		put(t, c.Client(), key, "")
		select {
		case resp := <-ch:
			require.Len(t, resp.Events, 1, "%v", resp.Err())
		case <-time.After(3 * time.Second):
			t.Error("the watch has gone silent")
		}
	})
}

// Through the proxy no progress moves a cursor, so it is as old as the watch's last event.
func TestAQuietWatchThroughTheProxyOutlivesAChangeOfEndpoints(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		proxy, err := c.NewProxy()
		require.NoError(t, err)
		cli := m.client(t, configOf(c, embedtest.Via(proxy.Endpoint())))
		ch := cli.Watch(t.Context(), "/quiet")
		expect(t, ch, put(t, c.Client(), "/quiet", ""))
		for range 3 {
			put(t, c.Client(), "/other", "")
		}
		compact(t, c)
		cli.SetEndpoints(c.Endpoints()...)
		time.Sleep(10 * stallTimeout)
		expect(t, ch, put(t, c.Client(), "/quiet", ""))
	})
}

func TestLongACatchUpThroughTheProxyOnABusyClusterEnds(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		proxy, err := c.NewProxy()
		require.NoError(t, err)
		var sent meter
		cli := m.client(t, configOf(c, embedtest.Via(proxy.Endpoint()), sent.option))
		from := put(t, c.Client(), "/k", "")
		keepWriting(t, c, time.Millisecond, append(strings.Fields(strings.Repeat("/other ", 19)), "/k")...)
		time.Sleep(200 * time.Millisecond)
		ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second)
		defer cancel()
		n := 0
		for resp := range cli.Watch(ctx, "/k", clientv3.WithRev(from)) {
			n += len(resp.Events)
		}
		t.Logf("%d events for %d requests", n, sent.count("Watch"))
		require.LessOrEqual(t, sent.count("Watch"), 9, "two probes, a create, and three restarts")
	})
}

func TestReplacingAWatchByOneFromAnOlderRevisionCostsNoLoginEachTime(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithAuth())
		from := put(t, c.Client(), "/k", "")
		for range 50 {
			put(t, c.Client(), "/other", "")
		}
		var sent meter
		cli := m.client(t, configOf(c, sent.option))
		sent.reset()
		cancelOld := func() {}
		for range 15 {
			ctx, cancel := context.WithCancel(t.Context())
			ch := cli.Watch(ctx, "/k", clientv3.WithRev(from))
			cancelOld()
			cancelOld = cancel
			expect(t, ch, from)
			time.Sleep(150 * time.Millisecond)
		}
		cancelOld()
		t.Logf("%d logins", sent.count("Authenticate"))
		require.LessOrEqual(t, sent.count("Authenticate"), 3)
	})
}

// The stock client is no measure here: it fails these watches, and does not log in for them.
func TestShortWatchesBesideAStreamWithALapsedTokenCostNoLoginEach(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithJWT(time.Minute))
		var sent meter
		cli := byNew.client(t, configOf(c, sent.option))
		cli.Watch(t.Context(), "/lasting")
		require.NoError(t, c.AddUser(bounded(t), "user", "password", "/mine/")) // which outdates every token
		sent.reset()
		for range 15 {
			ctx, cancel := context.WithCancel(t.Context())
			ch := cli.Watch(ctx, "/k")
			expect(t, ch, put(t, cli, "/k", ""))
			cancel()
			time.Sleep(20 * time.Millisecond)
		}
		require.LessOrEqual(t, sent.count("Authenticate"), 3)
	})
}

func TestLongASnapshotOutlivesAPauseOfItsMember(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		for i := range 3 {
			put(t, c.Client(), fmt.Sprint("/k", i), strings.Repeat(rand.Text(), 40_000))
		}
		var sent meter
		ls := linksTo(t, c, 3)
		for _, l := range ls {
			l.SetRate(mib)
		}
		snapshot, err := m.client(t, configOf(c, ls.option, sent.option)).SnapshotWithVersion(bounded(t))
		require.NoError(t, err)
		defer snapshot.Snapshot.Close() //nolint:errcheck // it is only read
		serving := ls[ls.index(t, sent.latest(t, "Snapshot"))]
		serving.Blackhole()
		defer time.AfterFunc(6*stallTimeout, serving.Heal).Stop()
		_, err = io.Copy(io.Discard, snapshot.Snapshot)
		assert.NoError(t, err)
	})
}

func TestAQuietWatchOutlivesAPauseOfItsLinkJustAfterACompaction(t *testing.T) {
	t.Parallel()
	eachCase(t, []string{"New, paused", "NewClient, paused", "NewClient, dead"}, func(t *testing.T, name string) {
		m, fault, _ := strings.Cut(name, ", ")
		c := embedtest.Start(t)
		var sent meter
		ls := linksTo(t, c, 3)
		cfg := configOf(c, ls.option, sent.option)
		ch := maker(m).client(t, cfg, watchstream.WithCursorRefresh(time.Hour)).Watch(t.Context(), "/quiet")
		sent.awaitChecks(t, 1, cfg.Endpoints...)
		serving := ls[ls.index(t, sent.latest(t, "Watch"))]
		fill(t, c.Client(), "/other", 3, 0)
		compact(t, c)
		serving.Blackhole()
		if fault == "dead" {
			time.Sleep(time.Minute)
			require.Empty(t, ch)
			requireSame(t, rpctypes.ErrCompacted, ending(t, ch))
			return
		}
		time.Sleep(2 * healingTime) // in which it has tried to move
		serving.Heal()
		expect(t, ch, put(t, c.Client(), "/quiet", ""))
	})
}

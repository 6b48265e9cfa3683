package contract

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
)

// inParallel calls do with each number below n, from many goroutines.
func inParallel(n int, do func(i int)) {
	var workers sync.WaitGroup
	var taken atomic.Int64
	for range 64 {
		workers.Go(func() {
			for i := int(taken.Add(1)) - 1; i < n; i = int(taken.Add(1)) - 1 {
				do(i)
			}
		})
	}
	workers.Wait()
}

func TestLoadOnAnyServerACancelStormDisturbsNothing(t *testing.T) {
	underLoad(t)
	sizes := map[string]int{"inprocess": 5000, "tcp": 50_000, "etcd-3.4": 50_000, "etcd-3.5": 50_000, "proxy": 100, "kine": 100}
	eachTarget(t, []string{"ours"}, nil, func(x *target) {
		kept := x.watch("/kept")
		ctx, kill := context.WithCancel(x.Context())
		doomed := make([]clientv3.WatchChan, sizes[x.server])
		inParallel(len(doomed), func(i int) {
			own := ctx
			if i%2 == 0 {
				var cancel context.CancelFunc
				own, cancel = context.WithCancel(ctx)
				x.Cleanup(cancel)
			}
			doomed[i] = x.cli.Watch(own, fmt.Sprint("/doomed/", i))
		})
		x.awaitWatchers(len(doomed) + 1)

		kill()
		fresh := x.watch("/kept")
		rev := x.put("/kept", "")
		expect(x.T, kept, rev)
		expect(x.T, fresh, rev)
		for _, ch := range doomed {
			expectClosed(x.T, ch)
		}
		x.awaitWatchers(1)
		eventually(x.T, "an empty queue", func() bool { return x.ours.Stats().QueueDepth == 0 })
		stats := x.ours.Stats()
		require.Equal(x, 2, stats.Watches)
		require.Zero(x, stats.Reconnects)
		require.GreaterOrEqual(x, stats.CancelsSent, uint64(len(doomed)))
	})
}

func TestTheEndOfAStreamStandsForItsCancels(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const n = 1000
		c := embedtest.Start(t)
		link := newLink(t, c.Member(0).Endpoint())
		_, w := connect(t, c, via(link.Endpoint()))
		ctx, kill := context.WithCancel(t.Context())
		inParallel(n, func(i int) { w.Watch(ctx, fmt.Sprint(i)) })
		link.Blackhole() // so that no more than one window can be sent
		kill()
		eventually(t, "the end of the stream", func() bool { return w.Stats().Streams == 0 })
		link.Heal()
		require.NoError(t, c.WaitWatchers(bounded(t), 0))

		stats := w.Stats()
		require.LessOrEqual(t, stats.CancelsSent, uint64(256))
		require.Equal(t, uint64(n), stats.CancelsSent+stats.CancelsCoalesced)
		require.GreaterOrEqual(t, stats.QueuePeak, n-256)
	})
}

func TestOnAnyServerAReconnectReplaysNothing(t *testing.T) {
	eachTarget(t, onlyOurs, except{"inprocess": noLink}, func(x *target) {
		x.put("/k", "before the watch")
		ch := x.watch("/k")
		x.link.Drop()
		expect(x.T, ch, x.put("/k", ""))
	})
}

func TestOnAnyServerEachWatchGetsOnlyItsOwnError(t *testing.T) {
	eachTarget(t, onlyOurs, except{"kine": "kine accepts an empty range"}, func(x *target) {
		ctx, cancel := context.WithCancel(x.Context())
		healthy := x.cli.Watch(ctx, "/k")
		old, at := x.put("/other", ""), x.put("/other", "")
		x.compact(at)

		require.NotErrorIs(x, ending(x.T, x.watch("/b", clientv3.WithRange("/a"))), rpctypes.ErrCompacted)
		requireSame(x.T, rpctypes.ErrCompacted, ending(x.T, x.watch("/other", clientv3.WithRev(old))))
		expect(x.T, healthy, x.put("/k", ""))
		x.awaitWatchers(1)
		cancel()
		expectClosed(x.T, healthy)
	})
}

func TestOnAnyServerAWatchCancelledWhileItOpensIsNotLeftOnTheServer(t *testing.T) {
	eachTarget(t, []string{"ours"}, except{"inprocess": noLink}, func(x *target) {
		kept := x.watch("/kept")
		x.link.SetDelay(20 * time.Millisecond)
		inParallel(50, func(i int) {
			ctx, cancel := context.WithTimeout(x.Context(), 10*time.Millisecond)
			defer cancel()
			x.cli.Watch(ctx, fmt.Sprint("/k", i))
		})
		x.watch("/later") // answered after every create before it
		x.awaitWatchers(2)
		expect(x.T, kept, x.put("/kept", ""))
		require.Equal(x, 2, x.ours.Stats().Feeds)
	})
}

func TestLoadOnAnyServerAnEventResponseHasTheRevisionOfItsLastEvent(t *testing.T) {
	underLoad(t)
	eachTarget(t, onlyOurs, nil, func(x *target) {
		first := x.put("/k/first", "")
		const n = 1100 // etcd catches up 1,000 revisions at a time
		// A key each, since kine drops puts that race on one.
		inParallel(n, func(i int) {
			_, err := x.store.Put(x.Context(), fmt.Sprint("/k/", i), "")
			assert.NoError(x, err)
		})
		x.put("/other", "")
		ch := x.watch("/k/", clientv3.WithPrefix(), clientv3.WithRev(first))
		for seen := 0; seen <= n; {
			resp := next(x.T, ch)
			seen += len(resp.Events)
			require.Equal(x, resp.Events[len(resp.Events)-1].Kv.ModRevision, resp.Header.Revision)
		}
	})
}

func TestOnAnyServerRequestedProgressIsNotLostToOtherWatches(t *testing.T) {
	const passedOn = "progress is passed on as this server gives it"
	eachTarget(t, onlyOurs, except{"proxy": noProgress, "kine": passedOn, "etcd-3.4": passedOn}, func(x *target) {
		old := x.put("/other", "")
		ch := x.watch("/k")
		rev := x.put("/other", "")
		// With the stock client, each of these makes the server drop the request.
		x.watch("/future", clientv3.WithRev(rev+100))
		x.watch("/catching-up", clientv3.WithRev(old))
		require.NoError(x, x.cli.RequestProgress(x.Context()))
		resp := next(x.T, ch)
		require.True(x, resp.IsProgressNotify())
		require.Equal(x, rev, resp.Header.Revision)
		expect(x.T, ch, x.put("/k", ""))
	})
}

func TestARequestTooLargeFailsOnlyItsWatch(t *testing.T) {
	t.Parallel()
	for limit, size := range map[string]int{"client": 3 << 20, "server": 1 << 20} {
		inBubble(t, limit, func(t *testing.T) {
			c := embedtest.Start(t, embedtest.WithConfig(func(cfg *embed.Config) { cfg.MaxRequestBytes = 1 << 10 }))
			cli, w := connect(t, c, nil)
			kept := w.Watch(t.Context(), "/k")
			err := ending(t, w.Watch(t.Context(), strings.Repeat("k", size)))
			require.Equal(t, codes.ResourceExhausted, status.Code(err))
			expect(t, kept, put(t, cli, "/k", ""))
			require.Equal(t, limit == "server", w.Stats().Reconnects > 0)
		})
	}
}

func TestTheClientsMessageLimitsApply(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, []embedtest.ClientOption{func(cfg *clientv3.Config) {
			cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 1000, 2000
		}})
		require.ErrorContains(t, ending(t, w.Watch(t.Context(), strings.Repeat("k", 1001))), "MaxCallSendMsgSize")
		ch := w.Watch(t.Context(), "/k")
		put(t, c.Client(), "/k", strings.Repeat("v", 2001))
		require.Equal(t, codes.ResourceExhausted, status.Code(ending(t, ch)))
	})
}

func TestTheClientsTLSAndCredentialsApply(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithTLS(), embedtest.WithAuth())
		cli, w := connect(t, c, nil)
		expect(t, w.Watch(t.Context(), "/k"), put(t, cli, "/k", ""))
	})
}

func TestAWatchOutlivesARestart(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, nil)
		ch := w.Watch(t.Context(), "/k")
		before := put(t, c.Client(), "/k", "")
		require.NoError(t, c.Member(0).Restart(bounded(t)))
		expect(t, ch, before, putSomehow(t, c.Client()))
	})
}

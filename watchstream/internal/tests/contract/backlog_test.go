package contract

import (
	"bytes"
	"context"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// fill writes key n times, and returns the revisions.
func fill(t *testing.T, kv clientv3.KV, key string, n, size int) (revisions []int64) {
	t.Helper()
	value := strings.Repeat("v", size)
	for range n {
		revisions = append(revisions, put(t, kv, key, value))
	}
	return revisions
}

// flood is fill from many goroutines, for when the revisions do not matter.
func flood(t *testing.T, kv clientv3.KV, key string, n, size int) {
	t.Helper()
	value, ctx := strings.Repeat("v", size), bounded(t)
	var writers errgroup.Group
	writers.SetLimit(64)
	for range n {
		writers.Go(func() error {
			_, err := kv.Put(ctx, key, value)
			return err
		})
	}
	require.NoError(t, writers.Wait())
}

// fillStore is fill for a long history. It writes straight to the store of a lone member, at a small
// part of the cost.
func fillStore(c *embedtest.Cluster, key string, n, size int) {
	store, value := c.Member(0).Server().KV(), bytes.Repeat([]byte("v"), size)
	for range n {
		store.Put([]byte(key), value, 0)
		time.Sleep(100 * time.Microsecond) // so that watchers keep up, as they do with a client's writes
	}
}

func awaitPaused(t *testing.T, w *watchstream.Watcher) {
	t.Helper()
	eventually(t, "a pause", func() bool { return w.Stats().PausedWatches == 1 })
}

func TestLongASlowConsumerIsPausedAndLosesNothing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const budget = 4 * mib
		c := embedtest.Start(t)
		var states changes
		_, w := connect(t, c, []embedtest.ClientOption{func(cfg *clientv3.Config) {
			cfg.MaxCallRecvMsgSize = 6 * mib // less than piles up during the pause
		}}, watchstream.WithBacklogBudget(budget), states.option())
		slow, twin, other := w.Watch(t.Context(), "/k"), w.Watch(t.Context(), "/k"), w.Watch(t.Context(), "/other")

		var revisions []int64
		for range 48 {
			rev := fill(t, c.Client(), "/k", 1, 256*kib)
			expect(t, twin, rev...)
			revisions = append(revisions, rev...)
		}
		states.await(t, "connected paused")
		require.Equal(t, "/k", states.all()[1].Key)
		expect(t, other, fill(t, c.Client(), "/other", 20, 10)...) // a burst, while the budget is spent
		require.Equal(t, uint64(1), w.Stats().Pauses)

		expect(t, slow, revisions...)
		last := put(t, c.Client(), "/k", "")
		expect(t, slow, last)
		expect(t, twin, last)
		eventually(t, "the twins to merge again", func() bool {
			stats := w.Stats()
			return stats.Feeds == 2 && stats.BacklogBytes == 0
		})
		require.GreaterOrEqual(t, w.Stats().BacklogPeakBytes, int64(budget))
		require.Less(t, w.Stats().BacklogPeakBytes, int64(budget+3*mib))
		require.Equal(t, watchstream.Resumed, states.all()[2].State)
	})
}

func TestOnAnyServerARevisionLargerThanTheBudgetGetsThrough(t *testing.T) {
	eachTarget(t, []string{"ours"}, nil, func(x *target) {
		if x.link == nil {
			x.Skip("an option is needed, and the connection is in this process")
		}
		w := install(x.T, x.cli, watchstream.WithBacklogBudget(1))
		ch := w.Watch(x.Context(), "/k")
		revisions := fill(x.T, x.store, "/k", 2, 100*kib)
		for w.Stats().PausedWatches == 0 && len(revisions) < 100 { // kine sends several at once
			revisions = append(revisions, x.put("/k", ""))
		}
		awaitPaused(x.T, w)
		expect(x.T, ch, revisions...)
	})
}

func TestAPausedWatchWhoseHistoryIsGoneGetsItsBacklogAndThenTheError(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, nil, watchstream.WithBacklogBudget(mib))
		slow := w.Watch(t.Context(), "/k")
		revisions := fill(t, c.Client(), "/k", 20, 256*kib)
		awaitPaused(t, w)
		twin := w.Watch(t.Context(), "/k")
		compact(t, c)

		expect(t, slow, revisions[:3]...) // they fill the budget, with the copy of the second that waits for the channel
		requireSame(t, rpctypes.ErrCompacted, ending(t, slow))
		expect(t, twin, put(t, c.Client(), "/k", ""))
	})
}

func TestTwinsCountTheirSharedBacklogOnce(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, nil, watchstream.WithBacklogBudget(8*mib)) // for the backlog, and two copies of an event for each twin
		twins := make([]clientv3.WatchChan, 100)
		inParallel(len(twins), func(i int) { twins[i] = w.Watch(t.Context(), "/k") })
		revisions := fill(t, c.Client(), "/k", 128, 16*kib)
		for _, ch := range twins {
			expect(t, ch, revisions...)
		}
		require.Zero(t, w.Stats().Pauses)
	})
}

// Each event weighs a mebibyte, and all are the same one.
func TestALiftedBudgetPausesNothingWhereTheDefaultDoes(t *testing.T) {
	const events = 300
	value := make([]byte, mib)
	for pauses, opts := range [][]watchstream.Option{{watchstream.WithBacklogBudget(0)}, nil} {
		synctest.Test(t, func(t *testing.T) {
			w := scripted(t, func(s *scene) error {
				id := s.accept().GetWatchId()
				for rev := range int64(events) {
					r := event(id, rev+2)
					r.Events[0].Kv.Value = value
					s.send(r)
				}
				return s.idle()
			}, opts...)
			w.Watch(t.Context(), "/k")
			synctest.Wait()
			require.EqualValues(t, pauses, w.Stats().Pauses)
			require.Equal(t, pauses == 0, w.Stats().BacklogBytes >= events*mib)
		})
	}
}

func TestAResponseThatWaitsInItsChannelCounts(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, nil)
		ch := w.Watch(t.Context(), "/k")
		revisions := fill(t, c.Client(), "/k", 1, mib)
		eventually(t, "it to be counted", func() bool { return w.Stats().BacklogBytes > mib })
		w.Watch(t.Context(), "/other") // which returns only after the receiver has finished with the response
		expect(t, ch, revisions...)
		require.Zero(t, w.Stats().BacklogBytes)
	})
}

func TestAWatchWithFragmentsKeepsToTheBudgetToo(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, nil, watchstream.WithBacklogBudget(mib))
		slow := w.Watch(t.Context(), "/k", clientv3.WithFragment())
		for left := len(fill(t, c.Client(), "/k", 24, 256*kib)); left > 0; {
			n := len(next(t, slow).Events)
			require.Contains(t, []int{1, 2, 3, 4, 5, 6, 7, 8}, n, "a response is to be no larger than a fragment")
			left -= n
		}
	})
}

func TestAPausedWatchCatchesUpWhateverTheLimitOnMessages(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, limited(mib), watchstream.WithBacklogBudget(mib)) // less than one of the server's fragments
		slow := w.Watch(t.Context(), "/k")
		revisions := fill(t, c.Client(), "/k", 20, 256*kib)
		awaitPaused(t, w)
		expect(t, slow, revisions...)
	})
}

func limited(bytes int) []embedtest.ClientOption {
	return []embedtest.ClientOption{func(cfg *clientv3.Config) { cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = bytes, bytes }}
}

func TestLoadALongPauseThroughTheProxySkipsNothing(t *testing.T) {
	underLoad(t)
	c := embedtest.Start(t)
	w := watcherBesideAnotherOnAProxy(t, c, watchstream.WithBacklogBudget(mib))
	slow := w.Watch(t.Context(), "/k")
	revisions := append(fill(t, c.Client(), "/k", 6, 300*kib), fill(t, c.Client(), "/k", 2300, 1)...)
	awaitPaused(t, w)
	expect(t, slow, revisions...)
}

func TestLoadACatchUpThatTheProxyJoinsToAnEarlierOneSkipsNothing(t *testing.T) {
	underLoad(t)
	c := embedtest.Start(t)
	w := watcherBesideAnotherOnAProxy(t, c)
	revisions := fill(t, c.Client(), "/k", 1500, 1)
	earlier := w.Watch(t.Context(), "/k", clientv3.WithRev(revisions[0]))
	later := w.Watch(t.Context(), "/k", clientv3.WithRev(revisions[900]))
	expect(t, earlier, revisions...)
	expect(t, later, revisions[900:]...)
}

// watcherBesideAnotherOnAProxy sets up a proxy on which another client watches /k. The
// proxy merges a catch-up of that key into that client's watch too early.
func watcherBesideAnotherOnAProxy(t *testing.T, c *embedtest.Cluster, opts ...watchstream.Option) *watchstream.Watcher {
	proxy, err := c.NewProxy()
	require.NoError(t, err)
	dial(t, clientv3.Config{Endpoints: []string{proxy.Endpoint()}}).Watch(t.Context(), "/k")
	_, w := connect(t, c, via(proxy.Endpoint()), opts...)
	return w
}

func TestAPausedWatchCatchesUpOverASlowLink(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		link := newLink(t, c.Member(0).Endpoint())
		_, w := connect(t, c, append(via(link.Endpoint()), func(cfg *clientv3.Config) { cfg.MaxCallRecvMsgSize = 4 * mib }),
			watchstream.WithBacklogBudget(mib))
		slow := w.Watch(t.Context(), "/k")
		revisions := fill(t, c.Client(), "/k", 26, 256*kib)
		awaitPaused(t, w)
		link.SetRate(270 * kib) // so that one fragment is a long silence
		expect(t, slow, revisions...)
	})
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // the first only moves pooled buffers to the victim cache
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestSoakASlowConsumerOf750MiB(t *testing.T) {
	onlyInSoak(t)
	c := embedtest.Start(t)
	_, w := connect(t, c, nil)
	ch := w.Watch(t.Context(), "/k")
	revisions := fill(t, c.Client(), "/k", 750, mib)
	awaitPaused(t, w)
	holding := liveHeap()
	for len(revisions) > 0 {
		for _, ev := range next(t, ch).Events {
			require.Equal(t, revisions[0], ev.Kv.ModRevision)
			revisions = revisions[1:]
		}
	}
	// The server is in this process too, so what was held is what reading gave back.
	t.Logf("held %d MiB of heap; the backlog peaked at %d MiB", (holding-liveHeap())/mib, w.Stats().BacklogPeakBytes/mib)
	require.InEpsilon(t, 256*mib, w.Stats().BacklogPeakBytes, 0.05)
}

// pausedUpTo returns a watch that was paused in a burst of the revisions from 2 to last. Its server
// sends a catch-up as fast as the stream takes it.
func pausedUpTo(t *testing.T, last int64) (*watchstream.Watcher, clientv3.WatchChan) {
	w := scripted(t, func(s *scene) error {
		return s.answerEach(func(c *pb.WatchCreateRequest) []*pb.WatchResponse {
			if c.StartRevision < 0 {
				return refusal(rpctypes.ErrCompacted.Error())
			}
			responses := []*pb.WatchResponse{created(c.WatchId)}
			if c.StartRevision > 0 {
				responses[0].Header = header(last)
			}
			for rev := max(c.StartRevision, 2); rev <= last; rev++ {
				responses = append(responses, event(c.WatchId, rev))
			}
			return responses
		})
	}, watchstream.WithBacklogBudget(1))
	ch := w.Watch(t.Context(), "/k")
	synctest.Wait()
	require.Equal(t, 1, w.Stats().PausedWatches)
	return w, ch
}

// Each pause would have the server send the rest of the catch-up again.
func TestAConsumerThatKeepsReadingIsNotPausedAgainWhileItCatchesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const last = 40
		w, ch := pausedUpTo(t, last)
		for rev := int64(2); rev <= last; rev++ {
			time.Sleep(10 * time.Millisecond)
			expect(t, ch, rev)
		}
		require.Equal(t, uint64(1), w.Stats().Pauses)
	})
}

// Other catch-ups share its stream, and wait for as long as that does.
func TestAConsumerThatStopsWhileItCatchesUpIsSoonPausedAgainAndLosesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const last = 40
		w, ch := pausedUpTo(t, last)
		for rev := int64(2); rev <= last; rev++ {
			if rev == last/2 {
				time.Sleep(100 * time.Millisecond)
				require.Equal(t, 1, w.Stats().PausedWatches)
			}
			time.Sleep(10 * time.Millisecond)
			expect(t, ch, rev)
		}
	})
}

// etcd answers no progress request while any watch of the stream is catching up, and with a
// steady flow of short replays one always is.
func TestAPausedWatchResumesBesideAFlowOfReplays(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		cli, w := connect(t, c, nil, watchstream.WithBacklogBudget(64<<10))
		slow := w.Watch(t.Context(), "/slow")
		w.Watch(t.Context(), "/idle")
		old := put(t, cli, "/old", "v")
		var revisions []int64
		for range 40 {
			revisions = append(revisions, put(t, cli, "/slow", strings.Repeat("x", 8<<10)))
		}
		eventually(t, "the pause", func() bool { return w.Stats().PausedWatches == 1 })

		ctx, stop := context.WithTimeout(t.Context(), 8*time.Second)
		var replays sync.WaitGroup
		defer replays.Wait()
		defer stop()
		replays.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(10 * time.Millisecond) {
				replays.Go(func() {
					ctx, cancel := context.WithCancel(ctx)
					defer cancel()
					<-w.Watch(ctx, "/old", clientv3.WithRev(old))
				})
			}
		})
		time.Sleep(2 * time.Second)

		began := time.Now()
		expect(t, slow, revisions...)
		require.Less(t, time.Since(began), 3*time.Second)
	})
}

package contract

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// These tests show that watches are kept apart. How long they wait is for the benchmarks.

// wiretap records the creates on a client's watch streams, and counts the values that come back.
type wiretap struct {
	mu         sync.Mutex
	creates    []*pb.WatchCreateRequest
	streams    atomic.Int64
	valueBytes atomic.Int64
}

func (wt *wiretap) option(cfg *clientv3.Config) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(func(
		ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
	) (grpc.ClientStream, error) {
		if isCheck(ctx) {
			return open(ctx, desc, cc, method, opts...)
		}
		wt.streams.Add(1)
		stream, err := open(ctx, desc, cc, method, opts...)
		return tappedStream{stream, wt}, err
	}))
}

type tappedStream struct {
	grpc.ClientStream
	tap *wiretap
}

func (s tappedStream) SendMsg(m any) error {
	if create := m.(*pb.WatchRequest).GetCreateRequest(); create != nil {
		s.tap.mu.Lock()
		s.tap.creates = append(s.tap.creates, create)
		s.tap.mu.Unlock()
	}
	return s.ClientStream.SendMsg(m)
}

func (s tappedStream) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	for _, ev := range m.(*pb.WatchResponse).Events {
		s.tap.valueBytes.Add(int64(len(ev.Kv.Value)))
	}
	return err
}

func (wt *wiretap) askedForFragments() bool {
	wt.mu.Lock()
	defer wt.mu.Unlock()
	return slices.ContainsFunc(wt.creates, (*pb.WatchCreateRequest).GetFragment)
}

func TestAReplayDoesNotHoldUpALiveWatch(t *testing.T) {
	t.Parallel()
	for _, first := range []string{"live", "replay"} {
		inBubble(t, first+" first", func(t *testing.T) {
			c := embedtest.Start(t)
			link := newLink(t, c.Member(0).Endpoint())
			var tap wiretap
			_, w := connect(t, c, append(via(link.Endpoint()), tap.option))
			var live clientv3.WatchChan
			if first == "live" { // and so its stream does not hear of the history
				live = w.Watch(t.Context(), "/live")
			}
			history := fill(t, c.Client(), "/old", 40, 64*kib)
			link.SetRate(256 * kib)
			replay := w.Watch(t.Context(), "/old", clientv3.WithRev(history[0]))
			if first == "replay" {
				live = w.Watch(t.Context(), "/live")
			}

			for range 3 {
				expect(t, live, put(t, c.Client(), "/live", ""))
			}
			require.NoError(t, w.RequestProgress(t.Context()))
			resp := next(t, live)
			require.True(t, resp.IsProgressNotify())
			require.Zero(t, tap.valueBytes.Load(), "the replay came first")

			link.SetRate(0)
			expect(t, replay, history...)
			resp = next(t, replay)
			require.True(t, resp.IsProgressNotify())
			expect(t, replay, put(t, c.Client(), "/old", ""))
			require.Equal(t, int64(2), tap.streams.Load())
		})
	}
}

func TestACatchUpStreamIsOpenedOnlyWhenNeededAndKeptWhileInUse(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		history := fill(t, c.Client(), "/k", 30, 1)
		var tap wiretap
		_, w := connect(t, c, []embedtest.ClientOption{tap.option})
		replay := func(from int) {
			t.Helper()
			expect(t, w.Watch(t.Context(), "/k", clientv3.WithRev(history[from])), history[from:]...)
			eventually(t, "it to join its twins", func() bool { return w.Stats().Feeds == 1 })
		}
		replay(0)
		replay(25)
		require.Equal(t, int64(1), tap.streams.Load(), "neither a first watch nor a recent one needs it")

		for range 5 {
			replay(0)
		}
		require.Equal(t, int64(2), tap.streams.Load())
		eventually(t, "it to be closed", func() bool { return w.Stats().Streams == 1 })
	})
}

func TestOnlyLargeEventsAreFetchedAgainInFragments(t *testing.T) {
	t.Parallel()
	for size, want := range map[int]bool{10: false, 4 * kib: true} {
		inBubble(t, fmt.Sprint(size, " bytes"), func(t *testing.T) {
			c := embedtest.Start(t)
			var tap wiretap
			_, w := connect(t, c, []embedtest.ClientOption{tap.option}, watchstream.WithBacklogBudget(1))
			ch := w.Watch(t.Context(), "/k")
			revisions := fill(t, c.Client(), "/k", 10, size)
			awaitPaused(t, w)
			expect(t, ch, revisions...)
			require.Equal(t, want, tap.askedForFragments())
		})
	}
}

// It is not parallel, because the heap is the whole process's.
func TestUnreadTwinsHoldACatchUpOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const twins, writes, budget = 1000, 500, 4 * mib
		c := embedtest.Start(t)
		link := newLink(t, c.Member(0).Endpoint())
		_, w := connect(t, c, via(link.Endpoint()), watchstream.WithBacklogBudget(budget))
		watches := make([]clientv3.WatchChan, twins)
		inParallel(twins, func(i int) { watches[i] = w.Watch(t.Context(), "/k") })
		link.Blackhole()
		fillStore(c, "/k", writes, 10)
		before := liveHeap()
		link.Drop()
		link.Heal()
		eventually(t, "every channel to hold a response", func() bool {
			return !slices.ContainsFunc(watches, func(ch clientv3.WatchChan) bool { return len(ch) == 0 })
		})

		held := liveHeap() - before // a copy for each would be over 60 MiB
		require.Less(t, held, int64(2*budget))
		require.Greater(t, w.Stats().BacklogBytes, held/3)
		for _, ch := range watches[:20] {
			events(t, ch, writes)
		}
		require.Zero(t, w.Stats().Pauses)
	})
}

func TestSlowReadersDoNotSilenceProgress(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, nil, watchstream.WithBacklogBudget(16*kib))
		idle := w.Watch(t.Context(), "/idle")
		ctx, stop := context.WithCancel(t.Context())
		var others sync.WaitGroup
		defer others.Wait()
		defer stop()
		for i := range 80 {
			ch := w.Watch(ctx, "/k", clientv3.WithRange(fmt.Sprint("/k/", i)))
			others.Go(func() {
				for range ch {
					time.Sleep(time.Duration(100+i) * time.Millisecond)
				}
			})
		}
		others.Go(func() {
			for value := strings.Repeat("v", 4*kib); ctx.Err() == nil; time.Sleep(40 * time.Millisecond) {
				_, _ = c.Client().Put(ctx, "/k", value) // it fails once ctx has ended
			}
		})
		eventually(t, "pauses without end", func() bool { return w.Stats().Pauses > 160 })

		for range 10 {
			rev := put(t, c.Client(), "/other", "")
			require.NoError(t, w.RequestProgress(t.Context()))
			require.GreaterOrEqual(t, next(t, idle).Header.Revision, rev)
		}
	})
}

func TestStreamsWithLapsedTokensAreHandedOverAndClosed(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithJWT(time.Hour))
		require.NoError(t, c.AddUser(bounded(t), "user", "password", "/k"))
		_, w := connect(t, c, []embedtest.ClientOption{embedtest.AsUser("user", "password")})
		var watches []clientv3.WatchChan
		for i := range 12 {
			watches = append(watches, w.Watch(t.Context(), "/k", clientv3.WithRange(fmt.Sprint("/k/", i))))
			_, err := c.Client().RoleAdd(bounded(t), fmt.Sprint("role", i))
			require.NoError(t, err)
			put(t, c.Client(), "/other", "")
			compact(t, c) // which would end a watch that was resumed, and not handed over
		}
		eventually(t, "the hand-overs", func() bool { return w.Stats().Streams == 2 })
		rev := put(t, c.Client(), "/k", "")
		for _, ch := range watches {
			expect(t, ch, rev)
		}
		requireNoAlarm(t, w)
	})
}

// pendingEvents is how many events the servers in this process hold for their clients.
func pendingEvents(t *testing.T) float64 {
	families, err := prometheus.DefaultGatherer.Gather()
	require.NoError(t, err)
	for _, f := range families {
		if f.GetName() == "etcd_debugging_mvcc_pending_events_total" {
			return f.GetMetric()[0].GetGauge().GetValue()
		}
	}
	t.Fatal("etcd has no gauge of pending events")
	return 0
}

// It is not parallel, because the gauge is the whole process's.
func TestPausesLeaveNothingBehindOnTheServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const rounds, writes, size = 2, 120, 32 * kib
		c := embedtest.Start(t)
		link := newLink(t, c.Member(0).Endpoint())
		_, w := connect(t, c, via(link.Endpoint()), watchstream.WithBacklogBudget(256*kib))
		w.Watch(t.Context(), "/keeps-the-stream")
		ch := w.Watch(t.Context(), "/k")
		before := pendingEvents(t)
		for range rounds {
			link.SetRate(4 * mib) // so that events are queued on the server when the watch is paused
			flood(t, c.Client(), "/k", writes, size)
			awaitPaused(t, w)
			link.SetRate(0)
			events(t, ch, writes)
			eventually(t, "the hand-over", func() bool { return w.Stats().Feeds == 2 })
		}
		eventually(t, "the server to hold nothing", func() bool { return pendingEvents(t) <= before })
	})
}

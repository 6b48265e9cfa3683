package proxy

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// storm writes n revisions of key from several goroutines, and returns them.
func (r *rig) storm(key string, n int) []int64 {
	const writers = 20
	first := r.put("/before", "") + 1
	var writing sync.WaitGroup
	for range writers {
		writing.Go(func() {
			for range n / writers {
				_, err := r.cluster.Client().Put(r.ctx, key, "")
				assert.NoError(r, err)
			}
		})
	}
	writing.Wait()
	revisions := make([]int64, n)
	for i := range revisions {
		revisions[i] = first + int64(i)
	}
	return revisions
}

// This is the deadlock: the client sends and does not read, and etcd would stop reading too.
func TestLoadTheServerReadsOnWhileItsClientOnlySends(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := newRig(t)
	const n = 15_000
	s := r.raw(r.ctx, r.proxy.Endpoint)
	s.ask(watchOf("/survivor"))
	for range n {
		s.send(watchOf("/doomed"))
	}
	for id := range int64(n) {
		s.send(cancelOf(id + 1))
	}
	for i := range 2 * n {
		resp := s.recv()
		require.Equal(t, []bool{i < n, i >= n}, []bool{resp.Created, resp.Canceled})
	}
	require.Equal(t, r.put("/survivor", ""), s.recv().Header.Revision)
	require.Equal(t, 1, r.proxy.Watcher.Stats().Watches)
}

func TestLongALinkThatPausesLosesNothingAndNeitherDoesALongCatchUp(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		link := r.link(r.proxy.Endpoint)
		paused, live := r.client(embedtest.Via(link.Endpoint())).Watch(r.ctx, "/k"), r.client().Watch(r.ctx, "/k")
		link.Blackhole()
		revisions := r.storm("/k", 3000)
		r.expect(live, revisions...)
		time.Sleep(time.Second)
		link.Heal()
		r.expect(paused, revisions...)

		r.expect(r.client().Watch(r.ctx, "/k", clientv3.WithRev(revisions[500])), revisions[500:]...)
	})
}

func TestLongAClientThatNeverReadsHarmsOnlyItself(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const budget = 2048 * kib
		r := newRig(t, watchstream.WithBacklogBudget(budget))
		stuck, gone := r.raw(r.ctx, r.proxy.Endpoint), r.raw(r.ctx, r.proxy.Endpoint)
		stuck.ask(watchOf("/k"))
		gone.ask(watchOf("/k"))
		healthy := r.client().Watch(r.ctx, "/k")
		var revisions []int64
		for range 200 {
			revisions = append(revisions, r.put("/k", strings.Repeat("v", 32*kib)))
			r.expect(healthy, revisions[len(revisions)-1])
		}
		stats := r.proxy.Watcher.Stats()
		require.Equal(t, 2, stats.PausedWatches)
		require.EqualValues(t, 2, stats.Pauses)
		require.Less(t, stats.BacklogPeakBytes, int64(budget/2))

		require.Positive(t, stats.OldestUnread)
		paused := 0
		for w := range r.proxy.Watcher.Watches() {
			if require.Equal(t, "/k", w.Key); w.State == watchstream.Paused {
				require.Positive(t, min(w.BacklogEvents, int(w.BacklogBytes), int(w.OldestUnread)))
				paused++
			}
		}
		require.Equal(t, 2, paused)

		gone.cancel()
		for len(revisions) > 0 {
			for _, ev := range stuck.recv().Events {
				require.Equal(t, revisions[0], ev.Kv.ModRevision)
				revisions = revisions[1:]
			}
		}
		r.eventually("the backlog to go", func(s watchstream.Stats) bool { return s.Watches == 2 && s.BacklogBytes == 0 && s.OldestUnread == 0 })
	})
}

func TestTwinsOnOneStreamCountTheirEventOnce(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, watchstream.WithBacklogBudget(4096*kib))
		s := r.raw(r.ctx, r.proxy.Endpoint)
		for range 100 {
			s.ask(watchOf("/k"))
		}
		rev := r.fill("/k", 1, 100*kib)[0]
		for range 100 {
			require.Equal(t, rev, s.recv().Header.Revision)
		}
		require.Zero(t, r.proxy.Watcher.Stats().Pauses)
	})
}

func limited(t *testing.T, limits ...serve.Option) *rig {
	return rigOf(t, embedtest.Start(t), serve.ProxyConfig{Limits: limits})
}

func TestAWatchPastTheLimitIsRefusedAndTheOthersGoOn(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := limited(t, serve.WithMaxWatches(2))
		s := r.raw(r.ctx, r.proxy.Endpoint)
		s.send(watchOf("/a"), watchOf("/b"))
		require.Equal(t, []int64{0, 1}, []int64{s.recv().WatchId, s.recv().WatchId})
		refusal := s.ask(watchOf("/c"))
		require.True(t, refusal.Created && refusal.Canceled)
		require.Contains(t, refusal.CancelReason, "allows 2 on one stream")
		require.NotZero(t, refusal.Header.MemberId)

		require.True(t, s.ask(cancelOf(0)).Canceled)
		require.False(t, s.ask(watchOf("/c")).Canceled)
		require.Equal(t, r.put("/b", ""), s.recv().Header.Revision)
		r.expect(r.client().Watch(r.ctx, "/other"), r.put("/other", ""))
	})
}

func TestLargeKeysCountAgainstTheMemoryOfWatches(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := limited(t, serve.WithWatchMemory(4096*kib))
		fill := func() (s *raw, n int) {
			s = r.raw(r.ctx, r.proxy.Endpoint)
			for ; n < 100; n++ {
				if resp := s.ask(watchOf(fmt.Sprint(n, strings.Repeat("k", 100*kib)))); resp.Canceled {
					require.Contains(t, resp.CancelReason, "no more memory")
					break
				}
			}
			return s, n
		}
		var streams []*raw
		for _, want := range []int{10, 10, 10, 10, 1, 0} { // a quarter each, and then little
			s, n := fill()
			require.Equal(t, want, n)
			streams = append(streams, s)
		}
		r.expect(r.client().Watch(r.ctx, "/small"), r.put("/small", ""))

		for _, s := range streams {
			s.cancel()
		}
		require.Eventually(t, func() bool { s, n := fill(); s.cancel(); return n == 10 }, patience, 10*time.Millisecond)
	})
}

func TestAKeyThatEtcdCannotTakeBreaksNoOtherWatch(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		other := r.client().Watch(r.ctx, "/k")
		s := r.raw(r.ctx, r.proxy.Endpoint)
		require.Contains(t, s.ask(watchOf(strings.Repeat("k", 2048*kib-20))).CancelReason, "too large")
		r.expect(other, r.put("/k", ""))
		require.Zero(t, r.proxy.Watcher.Stats().Reconnects)
	})
}

func TestLoadAStreamEndsWhenTooManyResponsesWaitForIt(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	r := limited(t, serve.WithMaxQueued(1000))
	other := r.client().Watch(r.ctx, "/k")
	s := r.raw(r.ctx, r.proxy.Endpoint)
	for range 100 { // it is the queue that counts, not the total
		for range 20 {
			s.ask(create(&pb.WatchCreateRequest{Key: []byte("/k"), WatchId: 1}))
		}
	}
	// If the stream's end waits behind unread responses, the proxy reads no more and Send blocks.
	var sending sync.WaitGroup
	defer sending.Wait()
	defer s.cancel()
	sending.Go(func() {
		for range 20_000 {
			if s.Send(watchOf("/k")) != nil { // Recv has the reason
				return
			}
		}
	})
	r.eventually("its watches to go, though it has not read", func(s watchstream.Stats) bool { return s.Watches == 1 && s.BacklogBytes == 0 })
	var err error
	for err == nil {
		_, err = s.Recv()
	}
	require.Equal(t, codes.ResourceExhausted, status.Code(err))
	require.ErrorContains(t, err, "does not read")
	r.expect(other, r.put("/k", ""))
}

func TestAPartitionedMemberIsLeftByWatchesAndCalls(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		r := rigOf(t, c, serve.ProxyConfig{})
		cli := r.client()
		ch := cli.Watch(r.ctx, "/k", clientv3.WithCreatedNotify())
		serving := r.next(ch).Header.MemberId
		var store *clientv3.Client
		for _, m := range c.Members() {
			if m.ID() == serving {
				m.Partition()
			} else {
				store = r.client(embedtest.Via(m.Endpoint()))
			}
		}
		for written := false; !written; { // there may be an election
			ctx, cancel := context.WithTimeout(r.ctx, time.Second)
			_, err := store.Put(ctx, "/k", "")
			cancel()
			require.NoError(t, r.ctx.Err())
			written = err == nil
		}
		require.NotEmpty(t, r.next(ch).Events)
		for range 10 {
			resp, err := cli.Get(r.ctx, "/k")
			require.NoError(t, err)
			require.NotEqual(t, serving, resp.Header.MemberId)
		}
	})
}

func TestARestartLosesNoEventAndNoLease(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		cli := r.client()
		ch := cli.Watch(r.ctx, "/k")
		lease, err := cli.Grant(r.ctx, 3)
		require.NoError(t, err)
		alive, err := cli.KeepAlive(r.ctx, lease.ID)
		require.NoError(t, err)
		<-alive
		revisions := r.fill("/k", 20, 0)
		r.proxy.Restart(r.ctx, func() { revisions = append(revisions, r.fill("/k", 20, 0)...) })
		require.NoError(t, r.ctx.Err(), "the drain waited for a stream that never ends")
		r.expect(ch, revisions...)
		for len(alive) > 0 {
			<-alive
		}
		require.NotNil(t, <-alive)
		time.Sleep(10 * time.Second)
		left, err := cli.TimeToLive(r.ctx, lease.ID)
		require.NoError(t, err)
		require.Positive(t, left.TTL)
	})
}

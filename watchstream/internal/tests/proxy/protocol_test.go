package proxy

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

func randomRequest(rng *rand.Rand, revision int64) *pb.WatchRequest {
	switch rng.IntN(12) {
	case 0, 1, 2:
		return cancelOf(rng.Int64N(12))
	case 3:
		return &pb.WatchRequest{}
	}
	c := &pb.WatchCreateRequest{
		Key:      []byte([]string{"", "a", "b", "c"}[rng.IntN(4)]),
		RangeEnd: []byte([]string{"", "", "\x00", "b", "d"}[rng.IntN(5)]),
		PrevKv:   rng.IntN(3) == 0, Fragment: rng.IntN(3) == 0,
		WatchId:       []int64{0, 0, rng.Int64N(12), -7}[rng.IntN(4)],
		StartRevision: []int64{0, 0, 0, -1, revision + 1, revision + 3}[rng.IntN(6)],
	}
	for range rng.IntN(4) / 2 * rng.IntN(3) {
		c.Filters = append(c.Filters, pb.WatchCreateRequest_FilterType(rng.IntN(3))) // the third is unknown
	}
	return create(c)
}

// transcript is the answers to requests, in order, and the events of each watch.
type transcript struct {
	answers []string
	events  map[int64][]string
}

// readUntil adds to the transcript up to a response that last accepts, which is left out.
func (s *raw) readUntil(to *transcript, last func(*pb.WatchResponse) bool) {
	for r := s.recv(); !last(r); r = s.recv() {
		if len(r.Events) == 0 {
			to.answers = append(to.answers, r.String())
		}
		for _, ev := range r.Events {
			to.events[r.WatchId] = append(to.events[r.WatchId], ev.String())
		}
	}
}

func TestLongRandomRequestsGetTheSameResponsesAsFromEtcd(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		const marker = 1000
		for seed := range uint64(15) {
			rng := rand.New(rand.NewPCG(seed, 0))
			streams := []*raw{r.raw(r.ctx, r.cluster.Endpoints()[0]), r.raw(r.ctx, r.proxy.Endpoint)}
			got := []*transcript{{events: map[int64][]string{}}, {events: map[int64][]string{}}}
			revision := r.put("0", "")
			for range 4 {
				var requests []*pb.WatchRequest
				for range 30 {
					requests = append(requests, randomRequest(rng, revision))
				}
				requests = append(requests, cancelOf(marker), create(&pb.WatchCreateRequest{Key: []byte("\xff"), WatchId: marker}))
				for i, s := range streams {
					s.send(requests...)
					s.readUntil(got[i], func(r *pb.WatchResponse) bool { return r.Created && r.WatchId == marker })
				}
				for range 6 {
					op := clientv3.OpPut(string(rune('a'+rng.IntN(3))), strconv.Itoa(rng.Int()))
					if rng.IntN(4) == 0 {
						op = clientv3.OpDelete("a", clientv3.WithRange("c"))
					}
					_, err := r.cluster.Client().Txn(r.ctx).Then(op, clientv3.OpPut("z", "")).Commit()
					require.NoError(t, err)
				}
				revision = r.put("0", "")
				for i, s := range streams { // the answer follows every event
					s.send(progress())
					s.readUntil(got[i], func(r *pb.WatchResponse) bool { return r.WatchId == -1 && r.Header.Revision == revision })
				}
			}
			require.NotEmpty(t, got[0].events)
			require.Equal(t, got[0], got[1], "seed %d", seed)
			for _, s := range streams {
				s.cancel()
			}
		}
		r.eventually("the watches to go", func(s watchstream.Stats) bool { return s.Watches == 0 && s.BacklogBytes == 0 })
	})
}

func TestCreatedComesInOrderThoughEtcdAnswersOnTwoStreams(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	old := r.fill("/k", 40, 0)
	s := r.raw(r.ctx, r.proxy.Endpoint)
	s.ask(watchOf("/live"))
	const n = 200
	for i := range int64(n) {
		s.send(create(&pb.WatchCreateRequest{Key: []byte("/k"), WatchId: i + 1, StartRevision: i % 2 * old[0]}))
	}
	for created, events := int64(0), 0; events < n/2*len(old) || created < n; {
		if resp := s.recv(); resp.Created {
			created++
			require.Equal(t, created, resp.WatchId)
		} else {
			require.LessOrEqual(t, resp.WatchId, created, "events before Created")
			events += len(resp.Events)
		}
	}
}

func TestACompactedWatchKeepsItsIDUntilItIsCancelled(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		revisions := r.fill("/k", 3, 0)
		_, err := r.cluster.Compact(r.ctx)
		require.NoError(t, err)
		var got [2][]string
		for i, endpoint := range []string{r.cluster.Endpoints()[0], r.proxy.Endpoint} {
			s := r.raw(r.ctx, endpoint)
			again := create(&pb.WatchCreateRequest{Key: []byte("/k"), WatchId: 5})
			for _, resp := range []*pb.WatchResponse{
				s.ask(create(&pb.WatchCreateRequest{Key: []byte("/k"), WatchId: 5, StartRevision: revisions[0]})),
				s.recv(), s.ask(again), s.ask(cancelOf(5)), s.ask(again),
			} {
				got[i] = append(got[i], resp.String())
			}
		}
		require.Contains(t, got[0][1], "compact_revision")
		require.Equal(t, got[0], got[1])
	})
}

func TestWatchesGoOnAfterTheClientHasClosedItsHalf(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		s := r.raw(r.ctx, r.proxy.Endpoint)
		s.send(watchOf("/k"))
		require.NoError(t, s.CloseSend())
		require.True(t, s.recv().Created)
		require.Equal(t, r.put("/k", ""), s.recv().Events[0].Kv.ModRevision)
	})
}

func TestOnlyAWatchThatAsksForFragmentsHasARevisionSplit(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		first := r.fill("/k/small", 10, 100*kib)[0]
		var puts []clientv3.Op
		for i := range 10 {
			puts = append(puts, clientv3.OpPut(fmt.Sprint("/k/", i), strings.Repeat("v", 100*kib)))
		}
		_, err := r.cluster.Client().Txn(r.ctx).Then(puts...).Commit()
		require.NoError(t, err)
		r.put("/k/last", "")

		for fragment, want := range map[bool]string{false: "2 2 2 2 2 10 1 ", true: "2 2 2 2 2 2+ 2+ 2+ 2+ 3 "} {
			s := r.raw(r.ctx, r.proxy.Endpoint)
			s.ask(create(&pb.WatchCreateRequest{Key: []byte("/k/"), RangeEnd: []byte("/k0"), StartRevision: first, Fragment: fragment}))
			var got string
			for events := 0; events < 21; {
				resp := s.recv()
				events += len(resp.Events)
				got += strconv.Itoa(len(resp.Events)) + map[bool]string{false: " ", true: "+ "}[resp.Fragment]
				require.Equal(t, resp.Events[len(resp.Events)-1].Kv.ModRevision, resp.Header.Revision)
			}
			require.Equal(t, want, got)
		}
	})
}

func TestProgressIsAnsweredToTheClientThatAsksAlone(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		asker, other := r.client(), r.client()
		asked, quiet := asker.Watch(r.ctx, "/k"), other.Watch(r.ctx, "/k")
		own := r.proxy.Watcher.Watch(r.ctx, "/k")
		for range 20 {
			rev := r.put("/other", "")
			require.NoError(t, asker.RequestProgress(r.ctx))
			resp := r.next(asked)
			require.True(t, resp.IsProgressNotify())
			require.Equal(t, rev, resp.Header.Revision)
		}
		rev := r.put("/k", "")
		for _, ch := range []clientv3.WatchChan{asked, quiet, own} {
			r.expect(ch, rev)
		}
	})
}

// The watches of one client come and go, catch up and are paused, so etcd answers for them at different revisions.
func TestLoadProgressFollowsAllEventsUpToItAndNoneAbove(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, watchstream.WithBacklogBudget(64*kib))
		first := r.fill("/k", 50, 100)[0]
		writing, stop := context.WithCancel(r.ctx)
		var writer sync.WaitGroup
		defer writer.Wait()
		defer stop()
		writer.Go(func() {
			// A writer that never rested could make the history grow faster than the watches catch up.
			for ; writing.Err() == nil; time.Sleep(2 * time.Millisecond) {
				_, _ = r.cluster.Client().Put(writing, "/k", "") // every revision is one of this key
			}
		})

		s := r.raw(r.ctx, r.proxy.Endpoint)
		reached := map[int64]int64{}
		s.send(watchOf("/k"), progress())
		for answers, from := 0, []int64{0}; answers < 20; {
			switch resp := s.recv(); {
			case resp.Created:
				if reached[resp.WatchId] = resp.Header.Revision; from[resp.WatchId] != 0 {
					reached[resp.WatchId] = first - 1
				}
			case resp.Canceled:
				delete(reached, resp.WatchId)
			case resp.WatchId == -1:
				for id, revision := range reached {
					require.Equal(t, resp.Header.Revision, revision, "watch %d", id)
				}
				answers++
				from = append(from, first, 0)
				s.send(create(&pb.WatchCreateRequest{Key: []byte("/k"), StartRevision: first}), progress(), watchOf("/k"), cancelOf(int64(len(from)-5)))
			default:
				for _, ev := range resp.Events {
					reached[resp.WatchId]++
					require.Equal(t, reached[resp.WatchId], ev.Kv.ModRevision)
				}
			}
		}
		require.Positive(t, r.proxy.Watcher.Stats().Pauses)
	})
}

func TestMetadataThatEtcdIgnoresDoesNotKeepClientsApart(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		var watches []clientv3.WatchChan
		for i := range 10 {
			ctx := metadata.AppendToOutgoingContext(r.ctx, "traceparent", strconv.Itoa(i), "hasleader", "no"+strconv.Itoa(i))
			watches = append(watches, r.client().Watch(ctx, "/k"))
		}
		stats := r.proxy.Watcher.Stats()
		require.Equal(t, []int{10, 1, 1}, []int{stats.Watches, stats.Feeds, stats.Streams})
		rev := r.put("/k", "")
		for _, ch := range watches {
			r.expect(ch, rev)
		}
	})
}

func TestOnlyAStreamThatRequiresALeaderEndsWithoutOne(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		r := rigOf(t, c, serve.ProxyConfig{})
		cli := r.client()
		old := r.put("/k", "")
		strict, plain := cli.Watch(clientv3.WithRequireLeader(r.ctx), "/k", clientv3.WithRev(old+1)), cli.Watch(r.ctx, "/k", clientv3.WithRev(old))
		r.expect(plain, old)
		for _, m := range c.Members() {
			m.Partition()
		}
		resp := r.next(strict)
		require.Equal(t, rpctypes.ErrNoLeader, resp.Err())
		r.expect(cli.Watch(r.ctx, "/k", clientv3.WithRev(old)), old)
		require.Empty(t, plain)
	})
}

func TestClosingTheWatcherTellsClientsToReconnect(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		s := r.raw(r.ctx, r.proxy.Endpoint)
		s.ask(watchOf("/k"))
		require.NoError(t, r.proxy.Watcher.Close())
		late := r.raw(r.ctx, r.proxy.Endpoint)
		late.send(watchOf("/k"))
		for _, s := range []*raw{s, late} {
			_, err := s.Recv()
			require.Equal(t, codes.Unavailable, status.Code(err))
		}
	})
}

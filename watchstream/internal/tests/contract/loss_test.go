package contract

import (
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// compactedAtItsNextEvent gives test a watch that has read all but the event that last makes,
// and the revision of that, at which the history has been compacted.
func compactedAtItsNextEvent(t *testing.T, opts []clientv3.OpOption, last func(*target) int64, test func(*target, clientv3.WatchChan, int64)) {
	for _, how := range []string{"paused", "disconnected"} {
		t.Run(how, func(t *testing.T) {
			eachTarget(t, []string{"ours"}, except{"inprocess": noLink, "kine": "kine compacts by itself"}, func(x *target) {
				w := install(x.T, x.cli, watchstream.WithBacklogBudget(1))
				ch := w.Watch(x.Context(), "/k", opts...)
				first := x.put("/k", "first")
				eventually(x.T, "the first event", func() bool { return len(ch) == 1 })
				held := w.Stats().BacklogBytes
				second := x.put("/k", "second")
				eventually(x.T, "the second", func() bool { return w.Stats().BacklogBytes > held })

				if how == "disconnected" {
					expect(x.T, ch, first, second)
					x.link.Blackhole()
				}
				rev := last(x)
				x.put("/other", "")
				x.compact(rev)
				if how == "disconnected" {
					x.link.Drop()
					x.link.Heal()
				} else {
					awaitPaused(x.T, w)
					expect(x.T, ch, first, second)
				}
				test(x, ch, rev)
			})
		})
	}
}

// The stock client would have had the previous value of an event that is late only because of a pause.
func TestOnAnyServerAPreviousValueThatWasCompactedIsAnErrorOnlyAfterAPause(t *testing.T) {
	overwrite := func(x *target) int64 { return x.put("/k", "third") }
	remove := func(x *target) int64 { return x.delete("/k") }
	for name, last := range map[string]func(*target) int64{"put": overwrite, "delete": remove} {
		t.Run(name, func(t *testing.T) {
			compactedAtItsNextEvent(t, []clientv3.OpOption{clientv3.WithPrevKV()}, last, func(x *target, ch clientv3.WatchChan, rev int64) {
				// An old etcd may skip a delete there, so no watch resumes at that revision.
				if strings.Contains(x.Name(), "/disconnected/") && x.server != "etcd-3.4" {
					expect(x.T, ch, rev)
					return
				}
				resp := next(x.T, ch)
				requireSame(x.T, rpctypes.ErrCompacted, resp.Err())
				require.Equal(x, rev, resp.CompactRevision)
			})
		})
	}
}

// aboutToPause returns a watch of /k that will be paused at its next event, and the revisions that it holds.
func aboutToPause(t *testing.T, c *embedtest.Cluster, opts ...clientv3.OpOption) (w *watchstream.Watcher, ch clientv3.WatchChan, held []int64) {
	_, w = connect(t, c, nil, watchstream.WithBacklogBudget(1))
	ch = w.Watch(t.Context(), "/k", append(opts, clientv3.WithPrevKV())...)
	for range 2 { // one for the channel, and one for the backlog
		before := w.Stats().BacklogBytes
		held = append(held, createAndDelete(t, c.Client()))
		eventually(t, "the response", func() bool { return w.Stats().BacklogBytes > before })
	}
	return w, ch, held
}

// createAndDelete does both to /k in one revision, which etcd allows only in nested transactions.
func createAndDelete(t *testing.T, kv clientv3.KV) int64 {
	t.Helper()
	nested := func(op clientv3.Op) clientv3.Op { return clientv3.OpTxn(nil, []clientv3.Op{op}, nil) }
	resp, err := kv.Txn(bounded(t)).Then(nested(clientv3.OpPut("/k", "")), nested(clientv3.OpDelete("/k"))).Commit()
	require.NoError(t, err)
	return resp.Header.Revision
}

func TestAKeyThatLivesForOneRevisionOfAnOutageEndsNoWatch(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		link := newLink(t, c.Member(0).Endpoint())
		cli := m.client(t, configOf(c, embedtest.Via(link.Endpoint())))
		all := cli.Watch(t.Context(), "/k", clientv3.WithPrevKV())
		deletes := cli.Watch(t.Context(), "/k", clientv3.WithPrevKV(), clientv3.WithFilterPut())
		link.Blackhole()
		rev := createAndDelete(t, c.Client())
		link.Drop()
		link.Heal()
		expect(t, all, rev, rev)
		expect(t, deletes, rev)
	})
}

func TestAKeyThatLivesForOneRevisionOfAPauseEndsNoWatch(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		w, all, held := aboutToPause(t, c)
		rev := createAndDelete(t, c.Client())
		awaitPaused(t, w)
		expect(t, all, held[0], held[0], held[1], held[1], rev, rev)

		w, deletes, held := aboutToPause(t, c, clientv3.WithFilterPut())
		rev = createAndDelete(t, c.Client())
		awaitPaused(t, w)
		expect(t, deletes, held[0], held[1], rev)
	})
}

func TestAPausedWatchOfDeletesEndsIfAPreviousValueWasCompacted(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		w, ch, held := aboutToPause(t, c, clientv3.WithFilterPut())
		put(t, c.Client(), "/k", "")
		require.NoError(t, w.RequestProgress(t.Context())) // which takes its cursor past the put
		eventually(t, "the cursor to move", func() bool {
			return slices.Collect(w.Watches())[0].Revision > held[1]
		})
		_, err := c.Client().Delete(bounded(t), "/k")
		require.NoError(t, err)
		awaitPaused(t, w)
		compact(t, c)
		expect(t, ch, held...)
		requireSame(t, rpctypes.ErrCompacted, ending(t, ch))
	})
}

func TestOnAnyServerADeleteAtTheCompactedRevisionIsNotSkipped(t *testing.T) {
	remove := func(x *target) int64 { return x.delete("/k") }
	compactedAtItsNextEvent(t, nil, remove, func(x *target, ch clientv3.WatchChan, rev int64) {
		if x.server == "etcd-3.4" { // which no longer has it
			requireSame(x.T, rpctypes.ErrCompacted, ending(x.T, ch))
		} else {
			expect(x.T, ch, rev)
		}
	})
}

func TestOnlyASingleEventOverTheLimitEndsAWatch(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		link := newLink(t, c.Member(0).Endpoint())
		_, w := connect(t, c, append(via(link.Endpoint()), limited(256*kib)...))
		many, huge := w.Watch(t.Context(), "/many"), w.Watch(t.Context(), "/huge")
		link.Blackhole()
		missed, before := fill(t, c.Client(), "/many", 60, 32*kib), put(t, c.Client(), "/huge", "")
		put(t, c.Client(), "/huge", strings.Repeat("v", 257*kib))
		link.Drop()
		link.Heal()

		expect(t, many, missed...)
		expect(t, huge, before)
		require.Equal(t, codes.ResourceExhausted, status.Code(ending(t, huge)))
		expect(t, many, put(t, c.Client(), "/many", ""))
		require.Equal(t, uint64(1), w.Stats().Reconnects)
	})
}

// It needs real time: the proxy holds a mutex while it waits to give up, which stops a bubble's clock.
func TestLoadAStreamThatTheProxyCancelsIsResumed(t *testing.T) {
	underLoad(t)
	core, logs := observer.New(zap.ErrorLevel)
	c := embedtest.Start(t, embedtest.WithLogger(zap.New(core)))
	proxy, err := c.NewProxy()
	require.NoError(t, err)
	link := newLink(t, proxy.Endpoint())
	var states changes
	_, w := connect(t, c, via(link.Endpoint()), states.option(), watchstream.WithStallTimeout(0))
	ch := w.Watch(t.Context(), "/k")

	writes := 1500 // which is more than the proxy queues, unless etcd falls behind and sends them in batches
	link.Blackhole()
	flood(t, c.Client(), "/k", writes, kib)
	eventually(t, "the proxy to give up", func() bool {
		put(t, c.Client(), "/k", "")
		writes++
		return logs.FilterMessageSnippet("failed to put a watch response").Len() > 0
	})
	link.Heal()
	events(t, ch, writes)
	states.await(t, "connected reconnecting connected")
	require.Equal(t, codes.Canceled, status.Code(states.all()[1].Err))
}

// answerEach answers every create with what answer makes of it, until the stream ends.
func (s *scene) answerEach(answer func(*pb.WatchCreateRequest) []*pb.WatchResponse) error {
	for {
		req, err := s.Recv()
		if err != nil {
			return nil
		}
		if create := req.GetCreateRequest(); create != nil {
			s.send(answer(create)...)
		}
	}
}

func refusal(reason string) []*pb.WatchResponse {
	return []*pb.WatchResponse{{Header: header(1), WatchId: -1, Created: true, Canceled: true, CancelReason: reason}}
}

func TestAServerThatIgnoresOurIDsGivesEachWatchItsOwnEvents(t *testing.T) {
	for _, probeAnswer := range []string{"", rpctypes.ErrCompacted.Error()} {
		for firstID := range int64(3) {
			synctest.Test(t, func(t *testing.T) {
				w := scripted(t, func(s *scene) error {
					id := firstID - 1
					return s.answerEach(func(c *pb.WatchCreateRequest) []*pb.WatchResponse {
						if c.StartRevision < 0 {
							return refusal(probeAnswer)
						}
						id++
						return []*pb.WatchResponse{created(id), event(id, int64(c.Key[0]))}
					})
				})
				var watches []clientv3.WatchChan
				for _, key := range []string{"a", "b", "c"} {
					watches = append(watches, w.Watch(bounded(t), key))
					time.Sleep(6 * time.Second) // for a probe, which takes one of our ids and none of its own
				}
				for i, ch := range watches {
					expect(t, ch, int64('a'+i))
				}
			})
		}
	}
}

func TestSharingFallsBackIfTheRefusalOfAnIDIsWordedDifferently(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := scripted(t, func(s *scene) error {
			var ids []int64
			return s.answerEach(func(c *pb.WatchCreateRequest) []*pb.WatchResponse {
				switch {
				case c.StartRevision < 0:
					return refusal(rpctypes.ErrCompacted.Error())
				case slices.Contains(ids, c.WatchId):
					return refusal("that id is taken")
				case string(c.Key) == "/write":
					return []*pb.WatchResponse{created(c.WatchId), event(ids[0], 2)}
				}
				ids = append(ids, c.WatchId)
				return []*pb.WatchResponse{created(c.WatchId)}
			})
		})
		first, second := w.Watch(t.Context(), "/k"), w.Watch(t.Context(), "/k")
		w.Watch(t.Context(), "/write")
		expect(t, first, 2)
		expect(t, second, 2)
	})
}

func TestAWatchWithNoKnownStartIsPausedAtItsFirstEventAndLosesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := scripted(t, func(s *scene) error {
			var id int64
			for {
				req, err := s.Recv()
				create := req.GetCreateRequest()
				switch {
				case err != nil:
					return nil
				case req.GetProgressRequest() != nil:
					s.send(&pb.WatchResponse{Header: &pb.ResponseHeader{Revision: 3}, WatchId: -1})
				case create == nil:
				case create.StartRevision < 0:
					s.send(&pb.WatchResponse{WatchId: -1, Created: true, Canceled: true})
				case string(create.Key) == "/write" || create.StartRevision == 5:
					id++
					s.send(&pb.WatchResponse{WatchId: id, Created: true})
					s.send(&pb.WatchResponse{WatchId: map[bool]int64{true: 1, false: id}[create.StartRevision == 0],
						Events: []*mvccpb.Event{{Kv: &mvccpb.KeyValue{ModRevision: 5}}}})
				default:
					id++
					s.send(&pb.WatchResponse{WatchId: id, Created: true})
				}
			}
		}, watchstream.WithBacklogBudget(1))
		ch := w.Watch(t.Context(), "/k", clientv3.WithCreatedNotify())
		require.NoError(t, w.RequestProgress(t.Context())) // which waits behind the Created, and spends the budget
		synctest.Wait()
		w.Watch(t.Context(), "/write")
		synctest.Wait()
		require.Equal(t, 1, w.Stats().PausedWatches)

		require.True(t, next(t, ch).Created)
		next(t, ch)
		expect(t, ch, 5)
	})
}

func TestAMemberThatIsNotYetCapableIsRetried(t *testing.T) {
	for _, code := range []codes.Code{codes.Unavailable, codes.FailedPrecondition} {
		synctest.Test(t, func(t *testing.T) {
			ready := time.Now().Add(time.Second)
			w := scripted(t, func(s *scene) error {
				if time.Now().Before(ready) {
					return status.Error(code, rpctypes.ErrorDesc(rpctypes.ErrGRPCNotCapable))
				}
				s.send(event(s.accept().GetWatchId(), 2))
				return s.idle()
			})
			expect(t, w.Watch(t.Context(), "/k"), 2)
		})
	}
}

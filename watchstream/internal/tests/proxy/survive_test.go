package proxy

import (
	"context"
	"fmt"
	"slices"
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

// writeAndCompact compacts past every watch that gets none of these writes, and returns that revision.
func (r *rig) writeAndCompact() int64 {
	r.fill("/other", 3, 0)
	revision, err := r.cluster.Compact(r.ctx)
	require.NoError(r, err)
	return revision
}

func (r *rig) expectProgress(ch clientv3.WatchChan, revision int64) {
	r.Helper()
	resp := r.next(ch)
	require.NoError(r, resp.Err())
	require.True(r, resp.IsProgressNotify())
	require.Equal(r, revision, resp.Header.Revision)
}

func TestARestartSendsProgressOnlyToWatchesThatNeedOrWantIt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		cli := r.client()
		quiet, busy := cli.Watch(r.ctx, "/k"), cli.Watch(r.ctx, "/busy")
		r.writeAndCompact()
		r.expect(busy, r.put("/busy", ""))
		recent, asking := cli.Watch(r.ctx, "/k"), cli.Watch(r.ctx, "/k", clientv3.WithProgressNotify())
		head := r.fill("/other", 3, 0)[2]
		future := cli.Watch(r.ctx, "/k", clientv3.WithRev(head+2), clientv3.WithProgressNotify())

		var missed []int64
		r.proxy.Restart(r.ctx, func() { missed = append(r.fill("/k", 2, 0), r.put("/busy", "")) })
		r.expectProgress(quiet, head)
		r.expectProgress(asking, head)
		for _, ch := range []clientv3.WatchChan{quiet, asking, recent} {
			r.expect(ch, missed[:2]...)
		}
		r.expect(future, missed[1])
		r.expect(busy, missed[2])
	})
}

func TestAQuietWatchOutlivesItsTokenAndACompaction(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := withUsers(t, embedtest.WithJWT(time.Hour))
		r := rigOf(t, c, serve.ProxyConfig{})
		link := r.link(c.Endpoints()[0])
		r.proxy = Start(t, []string{link.Endpoint()}, serve.ProxyConfig{}, watchstream.WithCursorRefresh(time.Second))
		ch := r.client(embedtest.AsUser("alice", "password")).Watch(r.ctx, "/alice/k")
		head := r.writeAndCompact()
		time.Sleep(3 * time.Second)

		require.NoError(t, c.AddUser(r.ctx, "carol", "password", "/carol/")) // any change makes all tokens stale
		link.Drop()
		r.expectProgress(ch, head)
		r.expect(ch, r.put("/alice/k", ""))
	})
}

func TestAClientThatDoesNotReadCannotKeepItsStreamFromEnding(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		s := r.twins("/k", 1)
		revisions := r.fill("/k", 10, 64*kib)
		var restart sync.WaitGroup
		defer restart.Wait()
		restart.Go(func() { r.proxy.Restart(r.ctx, func() {}) })
		time.Sleep(5 * time.Second)
		require.Empty(t, r.page().Clients)
		for {
			resp, err := s.Recv()
			if err != nil {
				require.Equal(t, codes.Unavailable, status.Code(err))
				return
			}
			require.NotEmpty(t, resp.Events)
			for _, ev := range resp.Events {
				require.Equal(t, revisions[0], ev.Kv.ModRevision)
				revisions = revisions[1:]
			}
		}
	})
}

// A client that is pinged in time is also never idle for long enough for a balancer to close its connection.
func TestClientsArePingedAndOneThatHasVanishedIsLetGo(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		brief, lasting := r.link(r.proxy.Endpoint), r.link(r.proxy.Endpoint)
		survivor := r.raw(t.Context(), brief.Endpoint())
		survivor.ask(watchOf("/k"))
		r.raw(t.Context(), lasting.Endpoint()).ask(watchOf("/k"))
		brief.Blackhole()
		lasting.Blackhole()
		time.Sleep(29 * time.Second)
		brief.Heal()
		time.Sleep(20 * time.Second)
		require.Equal(t, 1, r.proxy.Watcher.Stats().Watches)
		require.True(t, survivor.ask(cancelOf(0)).Canceled)
	})
}

func TestARollbackEndsWatchesAsCompacted(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		snapshot, err := r.cluster.Snapshot(r.ctx)
		require.NoError(t, err)
		ours, err := watchstream.New(r.client(), watchstream.WithStallTimeout(0)) // so that only the proxy can notice
		require.NoError(t, err)
		defer ours.Close() //nolint:errcheck // it is always nil
		stock, s := r.client(), r.twins("/k", 1)
		stockWatch, ourWatch := stock.Watch(r.ctx, "/k"), ours.Watch(r.ctx, "/k")
		revisions := r.fill("/k", 5, 0)
		r.expect(stockWatch, revisions...)
		r.expect(ourWatch, revisions...)

		require.NoError(t, r.cluster.Restore(r.ctx, snapshot))
		resp := r.next(stockWatch)
		require.Equal(t, rpctypes.ErrCompacted, resp.Err())
		resp = r.next(ourWatch)
		require.ErrorIs(t, resp.Err(), watchstream.ErrClusterChanged)

		resp = r.next(stock.Watch(r.ctx, "/k", clientv3.WithRev(revisions[4]+1)))
		require.Equal(t, rpctypes.ErrCompacted, resp.Err(), "a watch that comes back from the lost history")

		ended := s.recv()
		for !ended.Canceled {
			ended = s.recv()
		}
		require.Contains(t, ended.CancelReason, "rolled back")
		require.False(t, s.ask(create(&pb.WatchCreateRequest{Key: []byte("/k"), StartRevision: snapshot.Revision + 1})).Canceled)
		revision := r.put("/k", "")
		require.Len(t, s.recv().Events, 1)
		require.Equal(t, revision, s.ask(progress()).Header.Revision, "the same stream serves the new history")
	})
}

func TestAWatchThatComesBackAfterARestoredClusterHasPassedItEndsAsCompacted(t *testing.T) {
	t.Parallel()
	for name, tokens := range map[string]embedtest.Option{
		"a token that works":      embedtest.WithJWT(time.Hour),
		"a token that has lapsed": embedtest.WithJWT(8 * time.Second),
		"a token that etcd holds": embedtest.WithSimpleTokens(time.Hour),
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := withUsers(t, tokens)
				r := rigOf(t, c, serve.ProxyConfig{})
				link := r.link(c.Endpoints()[0])
				r.proxy = Start(t, []string{link.Endpoint()}, serve.ProxyConfig{})
				old := r.fill("/other", 40, 0)[10] // a restore shows by the revisions that its snapshot holds
				alice := r.client(embedtest.AsUser("alice", "password"))
				ch := alice.Watch(r.ctx, "/alice/k")
				snapshot, err := c.Snapshot(r.ctx)
				require.NoError(t, err)
				lost := r.fill("/other", 5, 0)
				time.Sleep(11 * time.Second) // by when the proxy's cursor has passed the lost writes

				link.Blackhole()
				require.NoError(t, c.Restore(r.ctx, snapshot))
				r.put("/alice/k", "")
				present := r.fill("/other", 10, 0)[9]
				link.Drop()
				link.Heal()
				resp := r.next(ch)
				if resp.IsProgressNotify() { // as the proxy sends before it has a client log in again
					resp = r.next(ch)
				}
				require.Equal(t, rpctypes.ErrCompacted, resp.Err())

				bob := r.client(embedtest.AsUser("bob", "password"))
				bob.Watcher, err = watchstream.New(bob) // which would end all its watches on the proof itself
				require.NoError(t, err)
				innocent := bob.Watch(r.ctx, "/bob/new")
				resp = r.next(bob.Watch(r.ctx, "/bob/k", clientv3.WithRev(lost[4]+1)))
				require.Equal(t, rpctypes.ErrCompacted, resp.Err(), "one that was away")
				for _, start := range []int64{0, 1, old, resp.CompactRevision, present, present + 1} {
					key := fmt.Sprint("/bob/", start)
					r.expect(bob.Watch(r.ctx, key, clientv3.WithRev(start)), r.put(key, ""))
				}
				r.expect(innocent, r.put("/bob/new", ""))
				time.Sleep(30 * time.Second)
				later, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				resp = r.next(alice.Watch(later, "/alice/k", clientv3.WithRev(lost[0])))
				require.Len(t, resp.Events, 1, "the new history can be read again")
			})
		})
	}
}

func TestAClientWhoseTokenARestoredClusterHoldsIsMadeToLogInAgain(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, withUsers(t, embedtest.WithSimpleTokens(time.Hour)), serve.ProxyConfig{})
		r.fill("/other", 50, 0) // a token names a raft index, which the restored cluster must not reach soon
		ch := r.client(embedtest.AsUser("alice", "password")).Watch(r.ctx, "/alice/k")
		r.expect(ch, r.put("/alice/k", ""))
		snapshot, err := r.cluster.Snapshot(r.ctx)
		require.NoError(t, err)

		require.NoError(t, r.cluster.Restore(r.ctx, snapshot.Bumped(1000)))
		restored := time.Now()
		resp := r.next(ch)
		require.Equal(t, rpctypes.ErrCompacted, resp.Err())
		require.Less(t, time.Since(restored), 10*time.Second)
	})
}

// The search for proof of the restore reads with the client's token, and gets no answer.
func TestATokenThatEtcdHoldsCountsAgainstNoMember(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, withUsers(t, embedtest.WithSimpleTokens(time.Hour)), serve.ProxyConfig{})
		snapshot, err := r.cluster.Snapshot(r.ctx)
		require.NoError(t, err)
		r.fill("/other", 50, 0) // a token names a raft index, which the restored cluster must not reach soon
		login, err := r.client().Authenticate(r.ctx, "alice", "password")
		require.NoError(t, err)
		s := r.raw(metadata.AppendToOutgoingContext(r.ctx, rpctypes.TokenFieldNameGRPC, login.Token), r.proxy.Endpoint)
		require.False(t, s.ask(watchOf("/alice/k")).Canceled)

		require.NoError(t, r.cluster.Restore(r.ctx, snapshot))
		r.eventually("the member to be back", func(s watchstream.Stats) bool { return s.UnwellMembers == 0 })
		for range 150 {
			require.Zero(t, r.proxy.Watcher.Stats().UnwellMembers)
			time.Sleep(100 * time.Millisecond)
		}
		for err == nil {
			_, err = s.Recv()
		}
		require.ErrorContains(t, err, "neither accepts nor refuses the token")
	})
}

func TestASlowLinkToEtcdIsNotTakenForAHeldToken(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, withUsers(t), serve.ProxyConfig{})
		link := r.link(r.cluster.Endpoints()[0])
		r.proxy = Start(t, []string{link.Endpoint()}, serve.ProxyConfig{})
		login, err := r.client().Authenticate(r.ctx, "alice", "password")
		require.NoError(t, err)
		link.SetDelay(1500 * time.Millisecond)
		s := r.raw(metadata.AppendToOutgoingContext(r.ctx, rpctypes.TokenFieldNameGRPC, login.Token), r.proxy.Endpoint)
		require.False(t, s.ask(watchOf("/alice/k")).Canceled)
	})
}

func rangeWithPrevious(prefix string) *pb.WatchRequest {
	return create(&pb.WatchCreateRequest{Key: []byte(prefix), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(prefix)), PrevKv: true})
}

func TestALargeDeleteHoldsUpNoProgressOfAnotherRange(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		link := r.link(r.cluster.Endpoints()[0])
		r.proxy = Start(t, []string{link.Endpoint()}, serve.ProxyConfig{})
		for i := range 24 {
			r.put(fmt.Sprint("/pods/", i), strings.Repeat("v", 128*kib))
		}
		var streams []*raw
		for _, prefix := range []string{"/pods/", "/pods/", "/nodes/"} {
			streams = append(streams, r.raw(r.ctx, r.proxy.Endpoint))
			streams[len(streams)-1].ask(rangeWithPrevious(prefix))
		}
		require.Equal(t, 2, r.proxy.Watcher.Stats().Feeds)

		link.SetRate(1024 * kib)
		began := time.Now()
		deleted, err := r.cluster.Client().Delete(r.ctx, "/pods/", clientv3.WithPrefix())
		require.NoError(t, err)
		require.Equal(t, deleted.Header.Revision, streams[2].ask(progress()).Header.Revision)
		answered := time.Since(began)
		require.Len(t, streams[0].recv().Events, 24)
		require.Less(t, answered, time.Since(began)/4)
	})
}

func TestRangesGetABoundedNumberOfStreams(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		watches := pb.NewWatchClient(r.dial(r.proxy.Endpoint))
		for i := range 140 {
			stream, err := watches.Watch(r.ctx)
			require.NoError(t, err)
			(&raw{rig: r, Watch_WatchClient: stream}).ask(rangeWithPrevious(fmt.Sprintf("/%d/", i)))
		}
		require.Equal(t, 128+1, r.proxy.Watcher.Stats().Streams)
	})
}

func TestAStreamWithoutWatchesThatRequiresALeaderEndsWithTheQuorum(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		r := rigOf(t, c, serve.ProxyConfig{})
		strict, plain := r.raw(clientv3.WithRequireLeader(r.ctx), r.proxy.Endpoint), r.raw(r.ctx, r.proxy.Endpoint)
		c.Member(0).Partition()
		r.eventually("the partition to be noticed", func(s watchstream.Stats) bool { return s.UnwellMembers == 1 })
		time.Sleep(2 * time.Second)
		require.True(t, strict.ask(create(&pb.WatchCreateRequest{StartRevision: -1})).Canceled, "the quorum is still there")

		c.Member(1).Stop()
		_, err := strict.Recv()
		require.Equal(t, rpctypes.ErrNoLeader, rpctypes.Error(err))
		require.True(t, plain.ask(watchOf("/k")).Created)
	})
}

func TestRequestsDoNotKeepAStreamWithoutWatchesFromLookingForALeader(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(2))
		r := rigOf(t, c, serve.ProxyConfig{})
		s := r.raw(clientv3.WithRequireLeader(r.ctx), r.proxy.Endpoint)
		c.Member(1).Stop()
		for s.Send(progress()) == nil {
			time.Sleep(300 * time.Millisecond)
		}
		_, err := s.Recv()
		require.Equal(t, rpctypes.ErrNoLeader, rpctypes.Error(err))
	})
}

func TestACallForOneMemberIsRefusedByAProxyThatStandsForSeveral(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(2))
		r := rigOf(t, c, serve.ProxyConfig{})
		advertised := Start(t, c.Endpoints()[:1], serve.ProxyConfig{AdvertiseURL: "localhost:23790"})
		for _, p := range []*Proxy{r.proxy, advertised} {
			conn := r.dial(p.Endpoint)
			_, err := pb.NewClusterClient(conn).MemberList(r.ctx, &pb.MemberListRequest{}) // as etcdctl --cluster does
			require.NoError(t, err)
			maintenance := pb.NewMaintenanceClient(conn)
			_, defragment := maintenance.Defragment(r.ctx, &pb.DefragmentRequest{})
			_, hash := maintenance.Hash(r.ctx, &pb.HashRequest{})
			_, hashKV := maintenance.HashKV(r.ctx, &pb.HashKVRequest{})
			_, move := maintenance.MoveLeader(r.ctx, &pb.MoveLeaderRequest{TargetID: c.Member(0).ID()})
			for _, err := range []error{defragment, hash, hashKV, move} {
				require.Equal(t, codes.FailedPrecondition, status.Code(err))
				require.ErrorContains(t, err, "acts on one member")
			}
			_, err = maintenance.Status(r.ctx, &pb.StatusRequest{})
			require.NoError(t, err)
		}
	})
}

func TestTwinsThatResumeTogetherShareAWatcherAndEachGetsItsOwnHistory(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const compacted = 5
		r := newRig(t)
		revisions := r.fill("/k", 20, 0)
		_, err := r.cluster.Client().Compact(r.ctx, revisions[compacted])
		require.NoError(t, err)
		streams := make([]*raw, len(revisions))
		for i := range streams {
			streams[i] = r.raw(r.ctx, r.proxy.Endpoint)
		}
		for i, s := range slices.Backward(streams) {
			s.send(create(&pb.WatchCreateRequest{Key: []byte("/k"), StartRevision: revisions[i]}))
			time.Sleep(time.Millisecond)
		}
		for range 200 {
			require.LessOrEqual(t, r.proxy.Watcher.Stats().Feeds, 3)
			time.Sleep(5 * time.Millisecond)
		}

		revisions = append(revisions, r.put("/k", ""))
		for i, s := range streams {
			require.True(t, s.recv().Created)
			if i < compacted {
				require.Equal(t, revisions[compacted], s.recv().CompactRevision)
				continue
			}
			var got []int64
			for len(got) < len(revisions[i:]) {
				resp := s.recv()
				require.NotEmpty(t, resp.Events)
				for _, ev := range resp.Events {
					got = append(got, ev.Kv.ModRevision)
				}
			}
			require.Equal(t, revisions[i:], got)
		}
	})
}

func TestClosingTheWatcherEndsAStreamWhoseFirstWatchWaitsForItsTwin(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		fromThePast := create(&pb.WatchCreateRequest{Key: []byte("/k"), StartRevision: r.put("/k", "")})
		first, s := r.twins("/other", 1), r.raw(r.ctx, r.proxy.Endpoint)
		first.ask(fromThePast)
		s.send(fromThePast, watchOf("/other"))
		r.eventually("all but the twin to start", func(s watchstream.Stats) bool { return s.Watches >= 3 })
		require.NoError(t, r.proxy.Watcher.Close())
		_, err := s.Recv()
		require.Equal(t, codes.Unavailable, status.Code(err))
	})
}

package contract

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/leasing"
	"go.etcd.io/etcd/server/v3/proxy/grpcproxy"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// lease makes cli answer reads from a cache, and write a key for each that it caches.
func lease(t *testing.T, cli *clientv3.Client) {
	kv, stop, err := leasing.NewKV(cli, "/leases/")
	require.NoError(t, err)
	t.Cleanup(stop)
	cli.KV = kv
}

// leasingProxy is grpc-proxy with --experimental-leasing-prefix. It returns its endpoint.
func leasingProxy(t *testing.T, c *embedtest.Cluster) string {
	upstream := byStock.client(t, configOf(c))
	lease(t, upstream)
	ctx, cancel := context.WithCancel(t.Context())
	kv, _ := grpcproxy.NewKvProxy(upstream)
	watch, done := grpcproxy.NewWatchProxy(ctx, zap.NewNop(), upstream)
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	pb.RegisterKVServer(server, kv)
	pb.RegisterWatchServer(server, watch)
	l, err := embedtest.Listen()
	require.NoError(t, err)
	go func() { _ = server.Serve(l) }()
	t.Cleanup(func() {
		cancel()
		server.Stop()
		<-done
	})
	return l.Addr().String()
}

func awaitQuorumReads(t *testing.T, sent *meter, n int) {
	t.Helper()
	for range n {
		before := sent.count("quorum read")
		eventually(t, "a quorum read", func() bool { return sent.count("quorum read") > before })
	}
}

func TestALeasingProxyIsNoRollbackAndIsMadeToWriteNothing(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		var sent meter
		cli := m.client(t, configOf(c, embedtest.Via(leasingProxy(t, c)), sent.option))
		_, err := cli.Get(bounded(t), "/cached") // from now on the proxy has an old header to answer with
		require.NoError(t, err)
		ch := cli.Watch(t.Context(), "/k")
		rev := put(t, c.Client(), "/k", "")
		expect(t, ch, rev)

		awaitQuorumReads(t, &sent, 3)
		require.Equal(t, rev+1, put(t, c.Client(), "/k", ""), "something else was written")
		expect(t, ch, rev+1)
		requireNoAlarm(t, watcherOf(cli))
	})
}

func TestAnInformerOnALeasingKVListsOnceAndWritesNothing(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		cli := m.client(t, configOf(c))
		lease(t, cli)
		core, log := observer.New(zap.WarnLevel)
		inf, err := informer.New(t.Context(), cli, "/in/", informer.WithLogger(zap.New(core)))
		require.NoError(t, err)
		defer inf.Stop()
		require.NoError(t, inf.WaitSynced(bounded(t)))

		first := put(t, c.Client(), "/out", "")
		for i, key := range []string{"/in/a", "/in/b", "/in/c"} {
			require.Equal(t, first+int64(i)+1, put(t, c.Client(), key, ""), "something else was written")
			snapshot, err := inf.Snapshot(bounded(t))
			require.NoError(t, err)
			require.Equal(t, i+1, snapshot.Len())
		}
		require.Empty(t, log.All())
	})
}

// staleReads gives the next few quorum reads the revision 1.
type staleReads struct{ ranges atomic.Int64 }

func (s *staleReads) option(cfg *clientv3.Config) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(func(
		ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
	) error {
		err := invoke(ctx, method, req, reply, cc, opts...)
		if r, ok := reply.(*pb.RangeResponse); ok && err == nil && s.ranges.Add(-1) >= 0 {
			r.Header.Revision = 1
		}
		return err
	}))
}

func TestOneLowRevisionEndsNothing(t *testing.T) {
	t.Parallel()
	each(t, []string{"member", "proxy"}, func(t *testing.T, to string) {
		eachMaker(t, func(t *testing.T, m maker) {
			c := embedtest.Start(t)
			proxy, err := c.NewProxy()
			require.NoError(t, err)
			// Behind a proxy, quorum reads are all that there is to go by.
			endpoints := map[string]string{"member": c.Member(0).Endpoint(), "proxy": proxy.Endpoint()}
			var stale staleReads
			var sent meter
			cli := m.client(t, configOf(c, embedtest.Via(endpoints[to]), stale.option, sent.option))
			ch := cli.Watch(t.Context(), t.Name())
			expect(t, ch, put(t, c.Client(), t.Name(), ""))
			time.Sleep(stallTimeout) // past the baseline

			stale.ranges.Store(1)
			if to == "member" { // which is audited only on a new connection
				require.NoError(t, c.Member(0).Restart(bounded(t)))
			}
			eventually(t, "a low read and a right one", func() bool { return stale.ranges.Load() < 0 })
			sent.awaitChecks(t, 1, endpoints[to])
			expect(t, ch, put(t, c.Client(), t.Name(), ""))
			require.Zero(t, watcherOf(cli).Stats().Stalls)
		})
	})
}

func TestOneLowRevisionMakesNoInformerListAgain(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var stale staleReads
		cli := byNewClient.client(t, configOf(c, stale.option))
		put(t, cli, "/in/k", "")
		core, log := observer.New(zap.WarnLevel)
		inf, err := informer.New(t.Context(), cli, "/in/", informer.WithLogger(zap.New(core)))
		require.NoError(t, err)
		defer inf.Stop()
		require.NoError(t, inf.WaitSynced(bounded(t)))

		stale.ranges.Store(1)
		snapshot, err := inf.Snapshot(bounded(t))
		require.NoError(t, err)
		require.Equal(t, 1, snapshot.Len())
		require.Negative(t, stale.ranges.Load(), "the low read was not made again")
		require.Empty(t, log.All())
	})
}

// deafStream loses what is sent on it once deaf is set.
type deafStream struct {
	grpc.ClientStream
	deaf *atomic.Bool
}

func (s deafStream) SendMsg(m any) error {
	if s.deaf.Load() {
		return nil
	}
	return s.ClientStream.SendMsg(m)
}

func TestAStreamThatBringsEventsButAnswersNoCreateIsStalled(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		var deaf, opened atomic.Bool
		cfg := configOf(c)
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(func(
			ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
		) (grpc.ClientStream, error) {
			stream, err := open(ctx, desc, cc, method, opts...)
			if err != nil || isCheck(ctx) || opened.Swap(true) {
				return stream, err
			}
			return deafStream{stream, &deaf}, nil
		}))
		var states changes
		cli := m.client(t, cfg, states.option())
		busy := cli.Watch(t.Context(), t.Name())

		deaf.Store(true)
		noticed := within(t, patience)
		blocked := opening(t.Context(), cli, "/other")
		eventually(t, "the second watch", func() bool {
			expect(t, busy, put(t, c.Client(), t.Name(), ""))
			time.Sleep(stallTimeout / 8)
			return len(blocked) > 0
		})
		noticed()
		states.await(t, "connected stalled reconnecting connected")
		require.ErrorContains(t, states.all()[1].Err, "gets no answer")
	})
}

func TestAStreamThatEndsForGoodIsLoggedAndReported(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(2))
		type witness struct {
			states changes
			log    *observer.ObservedLogs
			watch  clientv3.WatchChan
		}
		var witnesses []*witness
		for _, m := range ourMakers {
			core, log := observer.New(zap.WarnLevel)
			w := &witness{log: log}
			cli := m.client(t, configOf(c, embedtest.Via(c.Member(0).Endpoint())), w.states.option(), watchstream.WithLogger(zap.New(core)))
			w.watch = cli.Watch(clientv3.WithRequireLeader(t.Context()), "/k")
			witnesses = append(witnesses, w)
		}

		c.Member(1).Stop()
		for _, w := range witnesses {
			requireSame(t, rpctypes.ErrNoLeader, ending(t, w.watch))
			w.states.await(t, "connected failed")
			require.Equal(t, watchstream.StateChange{State: watchstream.Failed, Endpoint: c.Member(0).Endpoint(), Err: rpctypes.ErrNoLeader}, w.states.all()[1])
			eventually(t, "a warning", func() bool { return w.log.FilterMessage("watch stream failed").Len() == 1 })
		}
	})
}

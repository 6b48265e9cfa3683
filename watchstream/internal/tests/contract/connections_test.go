package contract

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestBehindALoadBalancerAWatchSeesNoEarlierWriteOfItsClient(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		leader, err := c.Leader(bounded(t))
		require.NoError(t, err)
		lagging := c.Member(0)
		if lagging == leader {
			lagging = c.Member(1)
		}
		lagging.Lag(50 * time.Millisecond)
		var dials atomic.Int64
		cli := m.client(t, configOf(c, embedtest.Via(leader.Endpoint()), dialling(func(ctx context.Context, addr string) (net.Conn, error) {
			if dials.Add(1) > 1 {
				addr = lagging.Endpoint()
			}
			return embedtest.Dial(ctx, addr)
		})))
		put(t, cli, "/k", "before")
		ch := cli.Watch(t.Context(), "/k")
		expect(t, ch, put(t, cli, "/k", "after"))
	})
}

func TestWithOneEndpointAWatcherForEachWatchDialsNothing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var dials atomic.Int64
		cli := byStock.client(t, configOf(c, dialling(func(ctx context.Context, addr string) (net.Conn, error) {
			dials.Add(1)
			return embedtest.Dial(ctx, addr)
		})))
		for range 5 {
			w := install(t, cli)
			expect(t, w.Watch(t.Context(), "/k"), put(t, c.Client(), "/k", ""))
			require.NoError(t, w.Close())
		}
		require.Equal(t, int64(1), dials.Load())
	})
}

func TestACatchUpNeedsNoLoginAndSoNoQuorum(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithAuth(), embedtest.WithMembers(2))
		cli := m.client(t, configOf(c, embedtest.Via(c.Member(0).Endpoint())))
		old := put(t, cli, "/old", "")
		fill(t, cli, "/other", 20, 0)
		expect(t, cli.Watch(t.Context(), "/live"), put(t, cli, "/live", ""))
		c.Member(1).Stop()
		expect(t, cli.Watch(bounded(t), "/old", clientv3.WithRev(old)), old)
	})
}

func TestAClientThatGainsEndpointsLeavesAPartitionedMember(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), noSplitVotes)
		cli := byNew.client(t, configOf(c, embedtest.Via(c.Member(0).Endpoint())))
		first := cli.Watch(t.Context(), "/k")
		require.NoError(t, cli.Sync(bounded(t)))
		time.Sleep(stallTimeout)
		// On the client's own connection, each of these streams would now go to another member.
		watches := []clientv3.WatchChan{first}
		for tenant := range 3 {
			watches = append(watches, cli.Watch(withTenant(t.Context(), tenant), "/k"))
		}
		for _, member := range c.Members() {
			majority := clientBeside(t, c, member)
			member.Partition()
			rev, healed := putSomehow(t, majority), within(t, healingTime)
			for _, ch := range watches {
				expect(t, ch, rev)
			}
			healed()
			member.Heal()
			time.Sleep(2 * stallTimeout)
		}
	})
}

func TestAnInterceptorThatRefusesTheChecksDelaysNoWatch(t *testing.T) {
	t.Parallel()
	refusing := func(code codes.Code) embedtest.ClientOption {
		unary := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if isCheck(ctx) {
				return status.Error(code, "no tenant")
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		}
		stream := func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			if isCheck(ctx) {
				return nil, status.Error(code, "no tenant")
			}
			return open(ctx, desc, cc, method, opts...)
		}
		return func(cfg *clientv3.Config) {
			cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainUnaryInterceptor(unary), grpc.WithChainStreamInterceptor(stream))
		}
	}
	for _, code := range []codes.Code{codes.Unauthenticated, codes.Unavailable} {
		t.Run(code.String(), func(t *testing.T) {
			eachMaker(t, func(t *testing.T, m maker) {
				c := embedtest.Start(t)
				cli := m.client(t, configOf(c, linksTo(t, c, 2).option, refusing(code)))
				opened := within(t, 50*time.Millisecond)
				ch := cli.Watch(t.Context(), "/k")
				opened()
				time.Sleep(3 * stallTimeout)
				expect(t, ch, put(t, cli, "/k", ""))
			})
		})
	}
}

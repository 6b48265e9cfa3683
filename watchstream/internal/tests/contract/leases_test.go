package contract

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

const leaseTTL = 10 * time.Second

// keepLease grants a lease and keeps it alive until ctx ends. closed counts it once its channel has closed.
func keepLease(ctx context.Context, t *testing.T, granter, keeper *clientv3.Client, closed *atomic.Int64) clientv3.LeaseID {
	lease, err := granter.Grant(ctx, int64(leaseTTL.Seconds()))
	require.NoError(t, err)
	renewals, err := keeper.KeepAlive(ctx, lease.ID)
	require.NoError(t, err)
	go func() {
		for range renewals { // only the end matters
		}
		closed.Add(1)
	}()
	return lease.ID
}

// clientsOf returns a function that makes clients of the endpoints. Those through a proxy share one.
func clientsOf(t *testing.T, m maker, c *embedtest.Cluster, via embedtest.ClientOption) func() *clientv3.Client {
	cfg := configOf(c, via)
	if m == throughOurProxy {
		m, cfg.Endpoints = byStock, []string{proxy.Start(t, cfg.Endpoints, serve.ProxyConfig{}).Endpoint}
	}
	return func() *clientv3.Client { return m.client(t, cfg) }
}

func TestLongLeasesOutliveTheLeadersHost(t *testing.T) {
	t.Parallel()
	eachCase(t, steered, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		ls := linksTo(t, c, 3)
		newClient := clientsOf(t, m, c, ls.option)
		var closed atomic.Int64
		for range 42 { // their renewals are spread over the 3.5 s between two of one lease
			keepLease(t.Context(), t, c.Client(), newClient(), &closed)
			time.Sleep(85 * time.Millisecond)
		}
		leader, err := c.Leader(bounded(t))
		require.NoError(t, err)
		for i, member := range c.Members() {
			if member == leader {
				ls[i].Blackhole()
			}
		}
		leader.Hang()
		time.Sleep(2 * leaseTTL)
		require.Zero(t, closed.Load())
		leases, err := clientBeside(t, c, leader).Leases(bounded(t))
		require.NoError(t, err)
		require.Len(t, leases.Leases, 42)
	})
}

func TestLoadManyLeasesAreKeptThroughADistantFollower(t *testing.T) {
	underLoad(t)
	eachCase(t, steered, func(t *testing.T, m maker) {
		const n = 2000
		c := embedtest.Start(t, embedtest.WithMembers(3))
		for _, member := range c.Members() {
			member.DelayForwarded(10 * time.Millisecond)
		}
		cli := clientsOf(t, m, c, embedtest.Via(c.Member(aFollower(t, c)).Endpoint()))()
		var closed atomic.Int64
		requireAllSucceed(t, inBackground(n, func() error {
			keepLease(t.Context(), t, c.Client(), cli, &closed)
			return nil
		}))
		time.Sleep(leaseTTL + 3*time.Second)
		require.Zero(t, closed.Load())
		leases, err := c.Client().Leases(bounded(t))
		require.NoError(t, err)
		require.Len(t, leases.Leases, n)
	})
}

func TestALeaseIsNotRenewedAfterItsHolderLetsGo(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var sent meter
		var closed atomic.Int64
		ls := linksTo(t, c, 2)
		cli := byNewClient.client(t, configOf(c, ls.option, sent.option))
		ctx, letGo := context.WithCancel(t.Context())
		defer letGo()
		id := keepLease(ctx, t, cli, cli, &closed)
		time.Sleep(time.Second)

		ls[ls.index(t, sent.latest(t, "LeaseKeepAlive"))].Blackhole()
		eventually(t, "a renewal on the dead link", func() bool { return sent.count("LeaseKeepAlive") == 2 })
		letGo()
		time.Sleep(leaseTTL - 2*time.Second)
		require.Equal(t, 2, sent.count("LeaseKeepAlive"))
		left, err := c.Client().TimeToLive(bounded(t), id)
		require.NoError(t, err)
		require.Negative(t, left.TTL)
	})
}

func TestAHolderLearnsThatItsLeaseIsGone(t *testing.T) {
	t.Parallel()
	each(t, []string{"revoked", "cut off"}, func(t *testing.T, fate string) {
		eachCase(t, steered, func(t *testing.T, m maker) {
			c := embedtest.Start(t)
			ls := linksTo(t, c, 2)
			var closed atomic.Int64
			id := keepLease(t.Context(), t, c.Client(), clientsOf(t, m, c, ls.option)(), &closed)
			time.Sleep(600 * time.Millisecond) // past the first renewal
			limit := leaseTTL + time.Second    // etcd's client looks at its deadlines once a second
			if fate == "revoked" {
				_, err := c.Client().Revoke(bounded(t), id)
				require.NoError(t, err)
				limit = leaseTTL / 2
			} else {
				ls[0].Blackhole()
				ls[1].Blackhole()
			}
			learnt := within(t, limit)
			eventually(t, "the channel to close", func() bool { return closed.Load() == 1 })
			learnt()
		})
	})
}

func TestASingleRenewalInFlightIsAnsweredByAnotherMember(t *testing.T) {
	t.Parallel()
	eachCase(t, steered, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		ls := linksTo(t, c, 3)
		cli, ctx := clientOfAll(t, m, c, ls), bounded(t)
		lease, err := cli.Grant(ctx, 10)
		require.NoError(t, err)
		ls[aFollower(t, c)].Blackhole()
		answered := within(t, 1500*time.Millisecond)
		requireAllSucceed(t, inBackground(6, func() error {
			_, err := cli.KeepAliveOnce(ctx, lease.ID)
			return err
		}))
		answered()
	})
}

// secondStreamFails is credentials that refuse the second stream of the call that they are given to.
type secondStreamFails struct{ streams atomic.Int64 }

func (*secondStreamFails) RequireTransportSecurity() bool { return false }

func (f *secondStreamFails) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	if f.streams.Add(1) == 2 {
		return nil, errors.New("refused")
	}
	return map[string]string{}, nil
}

// Unlike etcd's Go client, most ask once and wait. Their call must answer them or end.
func TestNoRenewalIsLostWithAStreamThatTheCallerDidNotOpen(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const n = 200
		c := embedtest.Start(t)
		ls := linksTo(t, c, 1)
		cli := byNewClient.client(t, configOf(c, ls.option))
		ctx, cancel := context.WithCancel(t.Context()) // with a deadline, any held renewal is repeated
		defer time.AfterFunc(patience, cancel).Stop()
		var fault secondStreamFails
		stream, err := pb.NewLeaseClient(cli.ActiveConnection()).LeaseKeepAlive(ctx, grpc.PerRPCCredentials(&fault))
		require.NoError(t, err)
		ls[0].SetDelay(200 * time.Millisecond) // so that one stream is not enough
		for id := range int64(n) {
			require.NoError(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: id + 1}))
		}
		for range n {
			_, err := stream.Recv()
			require.NoError(t, err)
		}
		require.GreaterOrEqual(t, fault.streams.Load(), int64(2))
	})
}

func TestABurstOfRenewalsCrossesALongLinkInAFewRoundTrips(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const n, roundTrip = 2000, 300 * time.Millisecond
		c := embedtest.Start(t)
		ls := linksTo(t, c, 1)
		cli := byNewClient.client(t, configOf(c, ls.option))
		stream, err := pb.NewLeaseClient(cli.ActiveConnection()).LeaseKeepAlive(bounded(t))
		require.NoError(t, err)
		ls[0].SetDelay(roundTrip / 2)
		answered := within(t, 5*roundTrip)
		for id := range int64(n) {
			require.NoError(t, stream.Send(&pb.LeaseKeepAliveRequest{ID: id + 1}))
		}
		for range n {
			_, err := stream.Recv()
			require.NoError(t, err)
		}
		answered()
	})
}

package discovery

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/naming/endpoints"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/discovery"
)

// register registers addr as "svc/x", under a context that then ends.
func register(t *testing.T, cli *clientv3.Client, addr string, ttl time.Duration) *discovery.Registration {
	ctx, cancel := context.WithCancel(patient(t))
	defer cancel()
	r, err := discovery.Register(ctx, cli, "svc/x", endpoints.Endpoint{Addr: addr}, ttl)
	require.NoError(t, err)
	t.Cleanup(func() { _ = r.Close() })
	return r
}

// stored returns the value and lease of a key, or their zero values.
func stored(t require.TestingT, cluster *embedtest.Cluster, key string) (string, clientv3.LeaseID) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	resp, err := cluster.Client().Get(ctx, key)
	require.NoError(t, err)
	if len(resp.Kvs) == 0 {
		return "", clientv3.NoLease
	}
	return string(resp.Kvs[0].Value), clientv3.LeaseID(resp.Kvs[0].Lease)
}

// holds waits until key has a value, and returns its lease.
func holds(t *testing.T, cluster *embedtest.Cluster, key, want string) (lease clientv3.LeaseID) {
	t.Helper()
	eventually(t, func(c *assert.CollectT) {
		var got string
		got, lease = stored(c, cluster, key)
		require.Equal(c, want, got)
	})
	return lease
}

func TestARecordIsWhatEtcdsManagerWritesAndGoesOnClose(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		endpoint := endpoints.Endpoint{Addr: "a:1", Metadata: map[string]int{"weight": 3}}
		manager, err := endpoints.NewManager(cluster.Client(), "svc")
		require.NoError(t, err)
		require.NoError(t, manager.AddEndpoint(patient(t), "svc/etcds", endpoint))
		want, _ := stored(t, cluster, "svc/etcds")

		r, err := discovery.Register(patient(t), cluster.Client(), "svc/x", endpoint, 59500*time.Millisecond)
		require.NoError(t, err)
		got, lease := stored(t, cluster, "svc/x")
		require.Equal(t, want, got)
		granted, err := cluster.Client().TimeToLive(patient(t), lease)
		require.NoError(t, err)
		require.EqualValues(t, 60, granted.GrantedTTL)

		require.NoError(t, r.Close())
		got, _ = stored(t, cluster, "svc/x")
		require.Empty(t, got)
		require.NoError(t, r.Close())
	})
}

func TestALostRecordIsPutBack(t *testing.T) {
	t.Parallel()
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				cluster, link := linked(t)
				cli, _ := k.client(t, link.Endpoint())
				r := register(t, cli, "a", time.Second)
				key := k.namespace + "svc/x"

				remove(t, cluster, key)
				lease := holds(t, cluster, key, record("a"))

				_, err := cluster.Client().Revoke(patient(t), lease)
				require.NoError(t, err)
				require.NotEqual(t, lease, holds(t, cluster, key, record("a")))

				cut(link)
				holds(t, cluster, key, "")
				link.Heal()
				holds(t, cluster, key, record("a"))

				require.NoError(t, r.Close())
				got, _ := stored(t, cluster, key)
				require.Empty(t, got)
			})
		})
	}
}

// countingLease counts the calls of KeepAlive, and fails Grant on request.
type countingLease struct {
	clientv3.Lease
	keepAlives atomic.Int32
	refuse     atomic.Bool
	refused    chan time.Time // when each Grant failed
}

func (l *countingLease) KeepAlive(ctx context.Context, id clientv3.LeaseID) (<-chan *clientv3.LeaseKeepAliveResponse, error) {
	l.keepAlives.Add(1)
	return l.Lease.KeepAlive(ctx, id)
}

func (l *countingLease) Grant(ctx context.Context, ttl int64) (*clientv3.LeaseGrantResponse, error) {
	if l.refuse.Load() {
		l.refused <- time.Now()
		return nil, rpctypes.ErrTooManyRequests
	}
	return l.Lease.Grant(ctx, ttl)
}

func counted(t *testing.T, cluster *embedtest.Cluster) (*clientv3.Client, *countingLease) {
	cli, _ := stock.client(t, cluster.Endpoints()[0])
	leases := &countingLease{Lease: cli.Lease, refused: make(chan time.Time, 100)}
	cli.Lease = leases
	return cli, leases
}

func TestASuccessorsRecordIsLeftAlone(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		cli, leases := counted(t, cluster)
		old := register(t, cli, "old", 3*time.Second)
		lease := holds(t, cluster, "svc/x", record("old"))
		successor := register(t, cluster.Client(), "new", time.Minute)

		_, err := cluster.Client().Revoke(patient(t), lease)
		require.NoError(t, err)
		eventually(t, func(c *assert.CollectT) { require.Greater(c, leases.keepAlives.Load(), int32(1)) })
		got, _ := stored(t, cluster, "svc/x")
		require.Equal(t, record("new"), got, "after the old one has got a new lease")

		require.NoError(t, successor.Close())
		holds(t, cluster, "svc/x", record("old"))

		register(t, cluster.Client(), "newer", time.Minute)
		require.NoError(t, old.Close())
		got, _ = stored(t, cluster, "svc/x")
		require.Equal(t, record("newer"), got)
	})
}

func TestRegisteringBacksOff(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		cli, leases := counted(t, cluster)
		refuseFive := func() {
			var times []time.Time
			for range 5 {
				times = append(times, <-leases.refused)
			}
			for i, least := range []time.Duration{50, 100, 200, 400} {
				require.GreaterOrEqual(t, times[i+1].Sub(times[i]), least*time.Millisecond)
			}
			leases.refuse.Store(false)
		}

		leases.refuse.Store(true)
		registered := make(chan error, 1)
		go func() {
			_, err := discovery.Register(t.Context(), cli, "svc/x", endpoints.Endpoint{Addr: "a"}, 2*time.Second)
			registered <- err // Closing the client stops it.
		}()
		refuseFive()
		require.NoError(t, <-registered)

		lease := holds(t, cluster, "svc/x", record("a"))
		leases.refuse.Store(true)
		_, err := cluster.Client().Revoke(patient(t), lease)
		require.NoError(t, err)
		refuseFive()
		holds(t, cluster, "svc/x", record("a"))
	})
}

func TestARefusalFailsRegisterAtOnce(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t, embedtest.WithAuth())
		require.NoError(t, cluster.AddUser(patient(t), "app", "password", "other/"))
		for user, want := range map[string]error{"app": rpctypes.ErrPermissionDenied, "": rpctypes.ErrUserEmpty} {
			cli, err := cluster.NewClient(embedtest.AsUser(user, "password"))
			require.NoError(t, err)
			_, err = discovery.Register(patient(t), cli, "svc/x", endpoints.Endpoint{Addr: "a"}, time.Minute)
			require.ErrorIs(t, err, want)
		}
	})
}

func TestNeitherRegisterNorCloseHangsInAnOutage(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		_, link := linked(t)
		cli, _ := stock.client(t, link.Endpoint())
		r, late := register(t, cli, "a", time.Minute), register(t, cli, "b", time.Minute)
		link.Blackhole()

		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		_, err := discovery.Register(ctx, cli, "svc/y", endpoints.Endpoint{Addr: "c"}, time.Minute)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorIs(t, r.Close(), context.DeadlineExceeded)

		_ = cli.Close()
		require.ErrorContains(t, late.Close(), "client was closed")
	})
}

package embedtest_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestWatchSurvivesATenMinuteOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		link, err := cluster.Member(0).NewLink()
		require.NoError(t, err)
		cli, err := cluster.NewClient(embedtest.Via(link.Endpoint()))
		require.NoError(t, err)
		watch := cli.Watch(t.Context(), "config")

		link.Blackhole()
		_, err = cluster.Client().Put(t.Context(), "config", "new")
		require.NoError(t, err)
		time.Sleep(10 * time.Minute)
		require.Empty(t, watch)

		link.Heal()
		require.Equal(t, "new", string((<-watch).Events[0].Kv.Value))
	})
}

func TestLoadThreeMembersOutlastATenMinuteOutage(t *testing.T) {
	if testing.Short() {
		t.Skip("a load test")
	}
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		link, err := c.Member(0).NewLink()
		require.NoError(t, err)
		ch := newClient(t, c, embedtest.Via(link.Endpoint())).Watch(t.Context(), "k")
		link.Blackhole()
		rev := put(t, c.Client(), "k")
		time.Sleep(10 * time.Minute)
		require.Empty(t, ch)
		link.Heal()
		requireEvent(t, ch, rev)
	})
}

func TestTheManualHasTheOutageThatIsTestedHere(t *testing.T) {
	source, err := os.ReadFile("virtual_test.go")
	require.NoError(t, err)
	page, err := os.ReadFile("../docs/embedtest.md")
	require.NoError(t, err)
	example := regexp.MustCompile(`(?ms)^func TestWatchSurvives.*?^}`).Find(source)
	require.NotEmpty(t, example)
	require.Contains(t, string(page), string(example))
}

func TestClientConfigIsAllThatAClientNeeds(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), embedtest.WithTLS(), embedtest.WithAuth())
		cli, err := clientv3.New(c.ClientConfig())
		require.NoError(t, err)
		defer cli.Close() //nolint:errcheck // it reports that a watch was open
		require.Equal(t, c.Endpoints(), cli.Endpoints())
		requireEvent(t, cli.Watch(t.Context(), "k"), put(t, cli, "k"))
	})
}

func TestATestsOwnServerIsReachedThroughListenAndDial(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		listener, err := embedtest.Listen()
		require.NoError(t, err)
		server := grpc.NewServer()
		healthpb.RegisterHealthServer(server, health.NewServer())
		go func() { _ = server.Serve(listener) }()
		conn, err := grpc.NewClient(listener.Addr().String(),
			grpc.WithContextDialer(embedtest.Dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
		require.NoError(t, err)
		defer func() { require.NoError(t, conn.Close()) }()
		require.NoError(t, second(healthpb.NewHealthClient(conn).Check(t.Context(), &healthpb.HealthCheckRequest{})))

		server.Stop()
		require.ErrorContains(t, second(embedtest.Dial(t.Context(), listener.Addr().String())), "refused")
	})
}

// The bubble fails the test if a goroutine is left.
func TestAWaitForALockLeavesNoGoroutine(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cli := embedtest.Start(t).Client()
		lock := func() error {
			lease, err := cli.Grant(t.Context(), 3600)
			require.NoError(t, err)
			request := &v3lockpb.LockRequest{Name: []byte("lock"), Lease: int64(lease.ID)}
			return second(v3lockpb.NewLockClient(cli.ActiveConnection()).Lock(within(t, time.Second), request))
		}
		require.NoError(t, lock())
		require.ErrorContains(t, lock(), "DeadlineExceeded")
	})
}

func requireWrongSide(t *testing.T, c *embedtest.Cluster, want string) {
	t.Helper()
	ctx, m := t.Context(), c.Member(0)
	for i, err := range []error{
		second(c.NewClient()), second(c.NewProxy()), second(m.NewLink()), second(embedtest.Dial(ctx, m.Endpoint())),
		second(c.Compact(ctx)), second(c.Leader(ctx)), m.Restart(ctx),
	} {
		require.ErrorContains(t, err, want, "call %d", i)
	}
	require.PanicsWithError(t, "embedtest: use the cluster: "+want, func() { c.Client() })
}

func TestAClusterRefusesUseFromAcrossABubblesEdge(t *testing.T) {
	t.Parallel()
	outer := embedtest.Start(t)
	var inner *embedtest.Cluster
	synctest.Test(t, func(t *testing.T) {
		requireWrongSide(t, outer, "it was started outside synctest.Test, and cannot be used inside")
		inner = embedtest.Start(t)
	})
	requireWrongSide(t, inner, "it was started inside synctest.Test, and cannot be used outside")
}

// BenchmarkTenMinuteOutage times a whole test: the cluster's start, the outage and Close.
// synctest.Test takes only a *testing.T, so each test runs in a process of its own, whose start counts too.
func BenchmarkTenMinuteOutage(b *testing.B) {
	self, err := os.Executable()
	require.NoError(b, err)
	for members, test := range map[int]string{1: "TestWatchSurvivesATenMinuteOutage", 3: "TestLoadThreeMembersOutlastATenMinuteOutage"} {
		b.Run(fmt.Sprintf("members=%d", members), func(b *testing.B) {
			for b.Loop() {
				out, err := exec.CommandContext(b.Context(), self, "-test.v", "-test.run=^"+test+"$").CombinedOutput()
				require.NoError(b, err, "%s", out)
				require.Contains(b, string(out), "--- PASS: "+test)
			}
		})
	}
}

// etcd gives a watcher 1,000 revisions in each pass, so the first pass syncs only one of these two.
func TestWatchersThatNeedDifferentNumbersOfPassesCatchUpInVirtualTime(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cli := embedtest.Start(t).Client()
		const writes = 1100
		for range writes {
			_, err := cli.Put(t.Context(), "k", "")
			require.NoError(t, err)
		}
		time.Sleep(time.Second - time.Duration(time.Now().Nanosecond())) // so that no pass comes between the two
		far := cli.Watch(t.Context(), "k", clientv3.WithRev(2))
		near := cli.Watch(t.Context(), "k", clientv3.WithRev(writes))
		require.Len(t, (<-near).Events, 2)
		require.Len(t, append((<-far).Events, (<-far).Events...), writes)
	})
}

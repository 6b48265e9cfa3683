package check

import (
	"context"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/target"
	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

const prefix = "/check/"

// newChecker has the command's default timeouts.
func newChecker(endpoints ...string) *Checker {
	return &Checker{
		Target:      target.Config{Endpoints: endpoints, DialTimeout: 2 * time.Second, CommandTimeout: 5 * time.Second},
		Prefix:      prefix,
		DialOptions: []grpc.DialOption{grpc.WithContextDialer(embedtest.Dial)},
	}
}

// run requires a check to end in time with the given outcomes: a cause, or else a verdict, for each row.
func run(t *testing.T, c *Checker, want ...string) result.Check {
	t.Helper()
	began := time.Now()
	found := c.Run(t.Context())
	require.Less(t, time.Since(began), 15*time.Second)
	var got []string
	for _, e := range found.Endpoints {
		if e.Verdict == result.Fail {
			require.True(t, strings.HasPrefix(e.Reason, e.Endpoint+" "), e.Reason)
			got = append(got, string(e.Cause))
		} else {
			got = append(got, string(e.Verdict))
		}
	}
	require.Equal(t, want, got, "%+v", found)
	return found
}

func newLink(t *testing.T, m *embedtest.Member) *embedtest.Link {
	t.Helper()
	link, err := m.NewLink()
	require.NoError(t, err)
	return link
}

func startOurProxy(t *testing.T, cluster *embedtest.Cluster) string {
	t.Helper()
	cli, err := watchstream.NewClient(cluster.ClientConfig())
	require.NoError(t, err)
	proxy, err := serve.NewProxy(cli, serve.ProxyConfig{})
	require.NoError(t, err)
	l, err := embedtest.Listen()
	require.NoError(t, err)
	go func() { _ = proxy.Serve(l) }()
	t.Cleanup(func() {
		proxy.Shutdown(context.Background())
		_ = cli.Close()
	})
	return l.Addr().String()
}

// keepBusy writes another key until the returned function is called.
func keepBusy(t *testing.T, cli *clientv3.Client) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var busy sync.WaitGroup
	busy.Go(func() {
		for ctx.Err() == nil {
			_, _ = cli.Put(ctx, prefix+"busy", "")
			time.Sleep(20 * time.Millisecond)
		}
	})
	return func() {
		cancel()
		busy.Wait()
	}
}

func TestAHealthyClusterPassesHoweverItIsReached(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t, embedtest.WithMembers(3))
		learner, err := cluster.AddLearner(t.Context())
		require.NoError(t, err)
		grpcProxy, err := cluster.NewProxy()
		require.NoError(t, err)
		distant := newLink(t, cluster.Member(1))
		distant.SetDelay(20 * time.Millisecond)
		first := cluster.Member(0).Endpoint()

		stop := keepBusy(t, cluster.Client())
		found := run(t, newChecker(first, distant.Endpoint(), first, grpcProxy.Endpoint(), startOurProxy(t, cluster), learner.Endpoint()),
			"pass", "pass", "pass", "pass", "skipped")
		stop()
		require.True(t, found.Passed())
		require.Equal(t, maxWrites, found.Writes)
		leader, err := cluster.Leader(t.Context())
		require.NoError(t, err)
		for _, e := range found.Endpoints[:4] {
			require.Equal(t, hex(leader.ID()), e.Leader)
			require.NotEmpty(t, e.Version)
			require.LessOrEqual(t, *e.Behind, int64(1))
		}
		near, far := found.Endpoints[0], found.Endpoints[1]
		require.Equal(t, hex(cluster.Member(1).ID()), far.Member)
		require.InDelta(t, 40, float64(*far.Open-*near.Open), 5)
		require.InDelta(t, 20, float64(*far.Event-*near.Event), 5)
		require.Empty(t, near.Notes)
		require.Contains(t, found.Endpoints[2].Notes[0], "grpc-proxy")
		require.Empty(t, found.Endpoints[3].Notes)

		left, err := cluster.Client().Get(t.Context(), prefix, clientv3.WithPrefix())
		require.NoError(t, err)
		require.Len(t, left.Kvs, 1, "only the busy key is left")
		leases, err := cluster.Client().Leases(t.Context())
		require.NoError(t, err)
		require.Empty(t, leases.Leases)

		require.False(t, run(t, newChecker(learner.Endpoint()), "skipped").Passed())
	})
}

func TestEachFaultOfAMemberIsNamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t, embedtest.WithMembers(3))
		// It is listed first, so that it would be the one to write through.
		sick := cluster.Member(0)
		healthy := newLink(t, cluster.Member(1))
		healthy.SetDelay(5 * time.Millisecond)
		c := newChecker(sick.Endpoint(), healthy.Endpoint())

		sick.Lag(time.Hour)
		found := run(t, c, "behind", "pass")
		require.GreaterOrEqual(t, *found.Endpoints[0].Behind, int64(maxWrites))
		require.Empty(t, found.Failures)

		sick.Lag(0)
		run(t, c, "pass", "pass")
		sick.Lag(1500 * time.Millisecond)
		require.Contains(t, run(t, c, "pass", "pass").Endpoints[0].Notes[0], "Slow")
		sick.Lag(0)

		sick.HoldStore()
		run(t, c, "behind", "pass")
		sick.Heal()

		sick.Mute()
		run(t, newChecker(sick.Endpoint()), "no_quorum")

		sick.Partition()
		found = run(t, c, "no_leader", "pass")
		require.Equal(t, "none", found.Endpoints[0].Leader)
		require.Equal(t, hex(sick.ID()), found.Endpoints[0].Member)

		// With no quorum nothing can be written, and the rows still say what there is to see.
		cluster.Member(2).Stop()
		found = run(t, c, "no_leader", "no_leader")
		require.Zero(t, found.Writes)
		require.NotEmpty(t, found.Endpoints[1].Version)
	})
}

func TestHangingAndStrayEndpointsDoNotSpoilTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, other := embedtest.Start(t), embedtest.Start(t)
		closed, freezing := newLink(t, cluster.Member(0)), newLink(t, cluster.Member(0))
		require.NoError(t, closed.Close())
		time.AfterFunc(time.Second, freezing.Blackhole)
		freezing.SetDelay(time.Millisecond)
		endpoints := []string{cluster.Member(0).Endpoint(), other.Member(0).Endpoint(), closed.Endpoint(), freezing.Endpoint()}
		want := []string{"pass", "another_cluster", "unreachable", "silent"}
		for range 40 {
			link := newLink(t, cluster.Member(0))
			link.Blackhole()
			endpoints, want = append(endpoints, link.Endpoint()), append(want, "silent")
		}
		require.Equal(t, maxWrites, run(t, newChecker(endpoints...), want...).Writes)

		untouched, err := other.Client().Get(t.Context(), "any")
		require.NoError(t, err)
		require.EqualValues(t, 1, untouched.Header.GetRevision())
	})
}

func TestCertificatesLoginsAndPermissionsAreNamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t, embedtest.WithTLS(), embedtest.WithAuth())
		require.NoError(t, cluster.AddUser(t.Context(), "alice", "secret", prefix))
		files := cluster.TLSFiles()
		as := func(user, password string) *Checker {
			c := newChecker(cluster.Member(0).Endpoint())
			c.Target.CACert, c.Target.Cert, c.Target.Key = files.CA, files.Cert, files.Key
			c.Target.User, c.Target.Password = user, password
			return c
		}
		c := as("alice", "secret")
		c.Cluster = true
		require.True(t, run(t, c, "pass").Passed())

		require.NotContains(t, run(t, as("alice", "wrong"), "login").Endpoints[0].Reason, "wrong")
		c = as("alice", "secret")
		c.Prefix = "/bob/"
		run(t, c, "permission")
		c.Target.CACert = ""
		require.Contains(t, run(t, c, "certificate").Endpoints[0].Reason, "unknown authority")

		_, err := cluster.Client().RoleGrantPermission(t.Context(), "alice", prefix, clientv3.GetPrefixRangeEnd(prefix), clientv3.PermissionType(clientv3.PermRead))
		require.NoError(t, err)
		found := run(t, as("alice", "secret"), "pass")
		require.True(t, found.Passed())
		require.Contains(t, found.Notes[0], "may not write")
		require.NotNil(t, found.Endpoints[0].Open)
		require.Nil(t, found.Endpoints[0].Event)
	})
}

func TestASlowLinkAndAChangeOfUsersAreNoFailures(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t, embedtest.WithJWT(time.Hour))
		slow := newLink(t, cluster.Member(0))
		slow.SetDelay(300 * time.Millisecond)
		c := newChecker(slow.Endpoint())
		c.Target.User, c.Target.Password = embedtest.RootUser, embedtest.RootPassword

		// This outdates the token between the login and the writes.
		added := make(chan error, 1)
		time.AfterFunc(3*time.Second, func() { added <- cluster.AddUser(t.Context(), "bob", "secret", "/bob/") })
		found := run(t, c, "pass")
		require.NoError(t, <-added)
		require.True(t, found.Passed(), found.Failures)
		require.Equal(t, 1, found.Writes, "a slow cluster gets fewer writes")
	})
}

func TestAFullClusterFailsAndIsStillDescribed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		_, err := pb.NewMaintenanceClient(cluster.Client().ActiveConnection()).Alarm(t.Context(),
			&pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, MemberID: cluster.Member(0).ID(), Alarm: pb.AlarmType_NOSPACE})
		require.NoError(t, err)
		found := run(t, newChecker(cluster.Endpoints()...), "pass")
		require.False(t, found.Passed())
		require.Contains(t, found.Failures[0], "database space exceeded")
		require.Contains(t, found.Endpoints[0].Notes[0], "NOSPACE")
	})
}

// The bubble also fails the test if any check leaves a goroutine.
func TestACanaryKeepsItsMembersThroughAnOutageAndFollowsANewCluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		member, seed := cluster.Member(0), newLink(t, cluster.Member(0))
		c := newChecker(seed.Endpoint())
		c.Cluster = true
		var metrics Metrics
		requireUp := func(value string) {
			t.Helper()
			require.NoError(t, testutil.CollectAndCompare(&metrics, strings.NewReader(`
# HELP watchstream_check_endpoint_up Whether watches work at the endpoint.
# TYPE watchstream_check_endpoint_up gauge
watchstream_check_endpoint_up{endpoint="http://`+member.Endpoint()+`"} `+value+"\n"), "watchstream_check_endpoint_up"))
		}

		seed.Blackhole()
		require.Contains(t, run(t, c, "silent").Failures[0], "member list")
		seed.Heal()
		metrics.Set(run(t, c, "pass"))
		requireUp("1")

		member.Stop()
		metrics.Set(run(t, c, "unreachable"))
		requireUp("0")

		require.NoError(t, cluster.Replace(t.Context()))
		metrics.Set(run(t, c, "pass"))
		requireUp("1")
		require.Zero(t, testutil.CollectAndCount(&metrics, "watchstream_check_endpoint_failure"))
	})
}

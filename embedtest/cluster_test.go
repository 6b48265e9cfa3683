package embedtest_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/watchstream/etcdwatch/embedtest"
)

// patience is how long a test waits for something that must happen.
const patience = 30 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, 10*time.Millisecond, what)
}

func newClient(t *testing.T, c *embedtest.Cluster, opts ...embedtest.ClientOption) *clientv3.Client {
	t.Helper()
	cli, err := c.NewClient(opts...)
	require.NoError(t, err)
	return cli
}

func clientOf(t *testing.T, c *embedtest.Cluster, m *embedtest.Member) *clientv3.Client {
	t.Helper()
	return newClient(t, c, embedtest.Via(m.Endpoint()))
}

func put(t *testing.T, cli *clientv3.Client, key string) int64 {
	t.Helper()
	resp, err := cli.Put(within(t, patience), key, "v")
	require.NoError(t, err)
	return resp.Header.Revision
}

func get(t *testing.T, cli *clientv3.Client, key string, opts ...clientv3.OpOption) *clientv3.GetResponse {
	t.Helper()
	resp, err := cli.Get(within(t, patience), key, opts...)
	require.NoError(t, err)
	return resp
}

func requireEvent(t *testing.T, ch clientv3.WatchChan, rev int64) {
	t.Helper()
	select {
	case resp := <-ch:
		require.NoError(t, resp.Err())
		require.NotEmpty(t, resp.Events)
		require.Equal(t, rev, resp.Events[0].Kv.ModRevision)
	case <-time.After(patience):
		require.FailNow(t, "no event", "revision %d", rev)
	}
}

func TestTCPAndInProcessClientsShareOneStore(t *testing.T) {
	c := embedtest.Start(t)
	tcp, local := newClient(t, c).Watch(t.Context(), "k"), c.InProcessClient().Watch(t.Context(), "k")
	rev := put(t, c.Client(), "k")
	requireEvent(t, tcp, rev)
	requireEvent(t, local, rev)
}

func TestWatchersFollowsOpeningAndCancelling(t *testing.T) {
	c := embedtest.Start(t)
	require.NoError(t, c.WaitWatchers(within(t, patience), 0))
	ctx, cancel := context.WithCancel(t.Context())
	c.Client().Watch(ctx, "a")
	c.InProcessClient().Watch(ctx, "b")
	require.Equal(t, 2, c.Watchers())

	err := c.WaitWatchers(within(t, time.Millisecond), 5)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, "there are 2")
	require.ErrorContains(t, c.WaitWatchers(ctx, -1), "negative")

	cancel()
	require.NoError(t, c.WaitWatchers(within(t, patience), 0))

	require.NoError(t, second(c.NewProxy()))
	require.NoError(t, c.WaitWatchers(within(t, patience), 2), "a proxy's own watches")
}

func TestBadOptionsNameTheirCause(t *testing.T) {
	for want, opt := range map[string]embedtest.Option{
		"WithMembers(0)":         embedtest.WithMembers(0),
		"WithMembers(100)":       embedtest.WithMembers(100),
		"WithSimpleTokens(1.5s)": embedtest.WithSimpleTokens(1500 * time.Millisecond),
		"WithJWT(0s)":            embedtest.WithJWT(0),
		"WithConfig: nil":        embedtest.WithConfig(nil),
		"WithLogger: nil":        embedtest.WithLogger(nil),
		"nil Option":             nil,
		"--heartbeat-interval":   embedtest.WithConfig(func(cfg *embed.Config) { cfg.TickMs = 0 }),
	} {
		_, err := embedtest.New(opt)
		require.ErrorContains(t, err, want)
	}
}

func TestConfigAndLoggerReachTheServer(t *testing.T) {
	core, logs := observer.New(zap.InfoLevel)
	c := embedtest.Start(t, embedtest.WithLogger(zap.New(core)),
		embedtest.WithConfig(func(cfg *embed.Config) { cfg.MaxRequestBytes = 1000 }))
	_, err := c.Client().Put(within(t, patience), "k", string(make([]byte, 2000)))
	require.ErrorIs(t, err, rpctypes.ErrRequestTooLarge)
	require.NotZero(t, logs.FilterMessage("starting an etcd server").Len())
}

func TestCloseTakesEverythingWithIt(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	c := embedtest.Start(t, embedtest.WithTLS())
	dir := c.Member(0).Server().Cfg.DataDir
	link, err := c.Member(0).NewLink()
	require.NoError(t, err)
	proxy, err := c.NewProxy()
	require.NoError(t, err)
	var watches []clientv3.WatchChan
	for _, cli := range []*clientv3.Client{
		c.Client(), c.InProcessClient(),
		newClient(t, c, embedtest.Via(link.Endpoint())), newClient(t, c, embedtest.Via(proxy.Endpoint())),
	} {
		watches = append(watches, cli.Watch(t.Context(), "k"))
	}
	link.Blackhole()
	silent, err := net.Dial("tcp", c.Member(0).Endpoint())
	require.NoError(t, err)

	require.NoError(t, c.Close())
	require.NoError(t, c.Close())

	require.NoError(t, silent.Close())
	for _, ch := range watches {
		for resp := range ch {
			require.Empty(t, resp.Events)
		}
	}
	_, err = os.Stat(dir)
	require.ErrorIs(t, err, os.ErrNotExist)
}

func TestAClosedClusterSaysSo(t *testing.T) {
	c := embedtest.Start(t)
	require.NoError(t, c.Close())
	ctx := t.Context()
	for i, err := range []error{
		second(c.NewClient()), second(c.NewProxy()), second(c.Member(0).NewLink()), second(c.Compact(ctx)),
		second(c.Leader(ctx)), second(c.AddLearner(ctx)), second(c.Snapshot(ctx)),
		c.Replace(ctx), c.Member(0).Restart(ctx), c.WaitWatchers(ctx, 0),
	} {
		require.ErrorContains(t, err, "the cluster is closed", "call %d", i)
	}
	require.Error(t, c.InProcessClient().Ctx().Err())
	require.PanicsWithValue(t, "embedtest: Member(1) of a cluster of 1; see WithMembers", func() { c.Member(1) })
}

func second[T any](_ T, err error) error { return err }

func TestLoadCloseEndsAStockClientWedgedByACancelStorm(t *testing.T) {
	if testing.Short() {
		t.Skip("a load test")
	}
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	c := embedtest.Start(t)
	cli := c.InProcessClient()
	cli.Watch(t.Context(), "kept")
	for wedged, storms := false, 0; !wedged; storms++ {
		require.Less(t, storms, 20, "the stock client no longer deadlocks")
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		for i := range 1000 {
			cli.Watch(ctx, fmt.Sprint(i))
		}
		cancel()
		wedged = errors.Is(c.WaitWatchers(within(t, time.Second), 1), context.DeadlineExceeded)
	}
	require.NoError(t, c.Close())
	eventually(t, "the server's watchers are gone", func() bool { return c.Watchers() == 0 })
}

type stuckWatcher struct {
	clientv3.Watcher
	release <-chan struct{}
}

func (w stuckWatcher) Close() error {
	<-w.release
	return nil
}

func TestCloseNamesAClientThatWillNotClose(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c, err := embedtest.New()
		require.NoError(t, err)
		newClient(t, c).Watcher = stuckWatcher{release: t.Context().Done()}
		require.ErrorContains(t, c.Close(), "a TCP client did not close")
		require.NoDirExists(t, c.Member(0).Server().Cfg.DataDir)
	})
}

func BenchmarkStartAndClose(b *testing.B) {
	for _, n := range []int{1, 3} {
		b.Run(fmt.Sprintf("members=%d", n), func(b *testing.B) {
			for b.Loop() {
				c, err := embedtest.New(embedtest.WithMembers(n))
				require.NoError(b, err)
				c.Client().Watch(b.Context(), "k")
				require.NoError(b, c.Close())
			}
		})
	}
}

func BenchmarkRestart(b *testing.B) {
	for _, n := range []int{1, 3} {
		b.Run(fmt.Sprintf("members=%d", n), func(b *testing.B) {
			c := embedtest.Start(b, embedtest.WithMembers(n))
			c.Client().Watch(b.Context(), "k")
			for i := 0; b.Loop(); i++ {
				require.NoError(b, c.Member(i%n).Restart(b.Context()))
			}
		})
	}
}

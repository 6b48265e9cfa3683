//go:build unix

package main

import (
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/net/http2"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/embedtest"
)

func TestSIGTERMSendsClientsToAnotherProxyWithNothingLost(t *testing.T) {
	t.Parallel()
	c, ctx := embedtest.Start(t, embedtest.WithAuth()), bounded(t)
	proxies := []*running{start(t, "--endpoints", c.Endpoints()[0], "--shared-prefix", "/"), start(t, "--endpoints", c.Endpoints()[0])}
	cli, err := c.NewClient(embedtest.Via(proxies[0].Listen))
	require.NoError(t, err)
	ch := cli.Watch(ctx, "/k")
	cli.SetEndpoints(proxies[0].Listen, proxies[1].Listen)

	for i := range 200 {
		if i == 20 {
			require.NoError(t, proxies[0].Process.Signal(syscall.SIGTERM))
		}
		put, err := c.Client().Put(ctx, "/k", "a secret")
		require.NoError(t, err)
		if i == 100 {
			code, log := proxies[0].finish()
			require.Zero(t, code, log)
			require.NotContains(t, log, "secret")
			require.NotContains(t, log, embedtest.RootPassword+`"`)
		}
		resp := <-ch
		require.Len(t, resp.Events, 1, resp.Err())
		require.Equal(t, put.Header.Revision, resp.Events[0].Kv.ModRevision)
	}
	require.NoError(t, proxies[1].Process.Signal(os.Interrupt))
	code, log := proxies[1].finish()
	require.Equal(t, terminal.Interrupted, code, log)
}

func TestWithAStandbyThePageShowsBothMembersOfAWatch(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t, embedtest.WithMembers(2))
	proxy := start(t, "--endpoints", strings.Join(c.Endpoints(), ","), "--standby")
	cli, err := c.NewClient(embedtest.Via(proxy.Listen))
	require.NoError(t, err)
	cli.Watch(bounded(t), "/k")

	var shown struct {
		Watches []struct {
			Member  string `json:"member"`
			Standby string `json:"standby_member"`
		}
	}
	for ctx := bounded(t); len(shown.Watches) == 0 || shown.Watches[0].Standby == ""; time.Sleep(10 * time.Millisecond) {
		require.NoError(t, ctx.Err(), "no standby is shown")
		_, body := proxy.get(t, "/debug/watches?format=json")
		require.NoError(t, json.Unmarshal([]byte(body), &shown))
	}
	watch := shown.Watches[0]
	require.ElementsMatch(t, c.Endpoints(), []string{watch.Member, watch.Standby})
	_, page := proxy.get(t, "/debug/watches")
	require.Contains(t, page, "<code>"+watch.Member+"</code> <small>standby</small> <code>"+watch.Standby+"</code>")
}

func TestTheMetricsAddressShowsWatchesAndReadiness(t *testing.T) {
	t.Parallel()
	c, ctx := embedtest.Start(t), bounded(t)
	link, err := c.Member(0).NewLink()
	require.NoError(t, err)
	link.Blackhole()
	proxy := start(t, "--endpoints", link.Endpoint(), "--dial-timeout=0", "--max-watches-per-stream=1", "--advertise-client-url", "127.0.0.1:23790")
	status := func(path string) int { code, _ := proxy.get(t, path); return code }
	require.Equal(t, http.StatusOK, status("/livez"))
	require.Equal(t, http.StatusServiceUnavailable, status("/readyz"))
	link.Heal()
	require.Eventually(t, func() bool { return status("/readyz") == http.StatusOK }, patience, 10*time.Millisecond)

	cli, err := c.NewClient(embedtest.Via(proxy.Listen))
	require.NoError(t, err)
	members, err := cli.MemberList(ctx)
	require.NoError(t, err)
	require.Equal(t, []string{"127.0.0.1:23790"}, members.Members[0].ClientURLs)
	cli.Watch(ctx, "/<b>", clientv3.WithPrefix())
	for path, want := range map[string]string{
		"/metrics": "\nwatchstream_watches 1\n", "/metrics?calls": `grpc_server_started_total{grpc_method="Watch"`,
		"/metrics?connections": "\nwatchstream_connections 1\n", "/": "/&lt;b&gt;", "/debug/watches?format=json": `/\u003cb\u003e`,
	} {
		_, page := proxy.get(t, path)
		require.Contains(t, page, want)
	}
	refused := <-cli.Watch(ctx, "/another")
	require.ErrorContains(t, refused.Err(), "too many watches")
}

func TestUnixSocketsServeOnBothSidesAndSIGHUPIsSurvived(t *testing.T) {
	t.Parallel()
	c, ctx := embedtest.Start(t), bounded(t)
	dir, err := os.MkdirTemp("", "") //nolint:usetesting // a socket's path must be short
	require.NoError(t, err)
	defer os.RemoveAll(dir) //nolint:errcheck // it is temporary
	abandoned, err := net.ListenUnix("unix", &net.UnixAddr{Name: dir + "/inner"})
	require.NoError(t, err)
	abandoned.SetUnlinkOnClose(false)
	require.NoError(t, abandoned.Close())

	inner := start(t, "--endpoints", c.Endpoints()[0], "--listen-addr", "unix://"+dir+"/inner")
	outer := start(t, "--endpoints", "unix://"+dir+"/inner", "--enable-pprof")
	require.Contains(t, refusal(t, terminal.BadArguments, "--endpoints", c.Endpoints()[0], "--listen-addr", "unix://"+dir+"/inner"), "in use")
	require.NoError(t, inner.Process.Signal(syscall.SIGHUP))
	cli, err := c.NewClient(embedtest.Via(outer.Listen))
	require.NoError(t, err)
	_, err = cli.Put(ctx, "/k", "v")
	require.NoError(t, err)
	for proxy, want := range map[*running]int{inner: http.StatusNotFound, outer: http.StatusOK} {
		code, _ := proxy.get(t, "/debug/pprof/heap")
		require.Equal(t, want, code)
	}

	require.NoError(t, inner.Process.Signal(syscall.SIGTERM))
	code, log := inner.finish()
	require.Zero(t, code, log)
	require.NoFileExists(t, dir+"/inner")
}

func TestAClientThatAnswersNoPingIsDropped(t *testing.T) {
	t.Parallel()
	proxy := start(t, "--endpoints", mute(t), "--dial-timeout=0", "--grpc-keepalive-interval=1s", "--grpc-keepalive-timeout=10ms")
	conn, err := net.Dial("tcp", proxy.Listen)
	require.NoError(t, err)
	defer conn.Close() //nolint:errcheck // the proxy has closed it
	require.NoError(t, conn.SetDeadline(time.Now().Add(15*time.Second)))
	_, err = io.WriteString(conn, http2.ClientPreface)
	require.NoError(t, err)
	require.NoError(t, http2.NewFramer(conn, nil).WriteSettings())
	_, err = io.ReadAll(conn)
	require.NoError(t, err)
}

// A call cannot show this, as the test binary gets the decompressor from etcd's server.
func TestTheCommandTakesCompressedRequestsAsEtcdDoes(t *testing.T) {
	t.Parallel()
	linked, err := exec.CommandContext(bounded(t), "go", "list", "-deps", ".").Output()
	require.NoError(t, err)
	require.True(t, strings.Contains(string(linked), "google.golang.org/grpc/encoding/gzip\n"), "gRPC's gzip is not linked")
}

func TestALearnerThatAnswersFirstDoesNotStopTheStart(t *testing.T) {
	t.Parallel()
	c, ctx := embedtest.Start(t), bounded(t)
	learner, err := c.AddLearner(ctx)
	require.NoError(t, err)
	far, err := c.Member(0).NewLink()
	require.NoError(t, err)
	far.SetDelay(100 * time.Millisecond)
	proxy := start(t, "--endpoints", learner.Endpoint()+","+far.Endpoint())
	for range 2 {
		code, page := proxy.get(t, "/readyz")
		require.Equal(t, http.StatusOK, code, page)
	}
}

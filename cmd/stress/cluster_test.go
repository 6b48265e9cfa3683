package main

import (
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/target"
	"github.com/watchstream/etcdwatch/embedtest"
)

// args leaves out only the password.
func (s server) args(first ...string) []string {
	return slices.Concat(first, []string{
		"--endpoints", s.Endpoint, "--cacert", s.CA, "--cert", s.Cert, "--key", s.Key,
		"--user", user, "--prefix", userPrefix, "--dial-timeout", "1m", "--command-timeout", "1m",
	})
}

func (s server) root(t *testing.T) *clientv3.Client {
	t.Helper()
	cli, err := target.Config{
		Endpoints: []string{s.Endpoint}, CACert: s.CA, Cert: s.Cert, Key: s.Key,
		User: embedtest.RootUser, Password: embedtest.RootPassword, DialTimeout: patience,
	}.NewClient()
	require.NoError(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

func keys(t *testing.T, cli *clientv3.Client) (all []string) {
	t.Helper()
	resp, err := cli.Get(t.Context(), "", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	require.NoError(t, err)
	for _, kv := range resp.Kvs {
		all = append(all, string(kv.Key))
	}
	return all
}

func revision(t *testing.T, cli *clientv3.Client) int64 {
	t.Helper()
	resp, err := cli.Get(t.Context(), "any")
	require.NoError(t, err)
	return resp.Header.GetRevision()
}

// listen returns a loopback address that hands its connections to serve, and counts them.
func listen(t *testing.T, serve func(net.Conn)) (address string, connections *atomic.Int64) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, l.Close()) })
	connections = new(atomic.Int64)
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			connections.Add(1)
			serve(conn)
		}
	}()
	return l.Addr().String(), connections
}

func hangUp(conn net.Conn) { _ = conn.Close() }

func TestLoadAStormOnARealClusterIsAnnouncedAndLeavesNothing(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	s := startServer(t)
	root := s.root(t)
	page := filepath.Join(t.TempDir(), "page.html")
	env := []string{
		"ETCDCTL_CACERT=" + s.CA, "ETCDCTL_CERT=" + s.Cert, "ETCDCTL_KEY=" + s.Key, "ETCDCTL_USER=" + user + ":" + password,
		"ETCDCTL_DIAL_TIMEOUT=1m", "ETCDCTL_COMMAND_TIMEOUT=1m",
	}
	in := start(t, env, "--endpoints", " https://"+s.Endpoint+" , "+s.Endpoint+",", "--prefix", userPrefix+"<b>\x1b[2J",
		"--watches", "50", "-w", "json", "--report", page).finish(t, 0)

	session := in.session(t)
	require.Equal(t, []string{"stock, tcp: pass", "watchstream, tcp: pass"}, verdicts(session))
	require.Equal(t, []string{"https://" + s.Endpoint, "https://" + s.Endpoint}, session.Parameters.Endpoints)
	require.Contains(t, in.stderr.String(), "About to load https://"+s.Endpoint)
	html, err := os.ReadFile(page)
	require.NoError(t, err)
	for _, text := range []string{in.stdout.String(), in.stderr.String(), string(html)} {
		require.NotContains(t, text, password)
		require.NotContains(t, text, "\x1b")
	}

	require.Empty(t, keys(t, root))
	leases, err := root.Leases(t.Context())
	require.NoError(t, err)
	require.Empty(t, leases.Leases)
	_, err = root.Get(t.Context(), "any", clientv3.WithRev(1))
	require.NoError(t, err, "the history was compacted")
}

func TestConnectionsToARealClusterCanBeDropped(t *testing.T) {
	t.Parallel()
	args := startServer(t).args("reconnect", "--watches", "10", "--drops", "1", "--client", "watchstream", "--password", password, "-w", "json")
	require.Equal(t, []string{"watchstream, tcp: pass"}, verdicts(stress(t, 0, args...).session(t)))
}

func TestARealClusterGetsNoLoadAfterARefusal(t *testing.T) {
	t.Parallel()
	s := startServer(t)
	root := s.root(t)
	_, err := root.Put(t.Context(), userPrefix+"taken/key", "precious")
	require.NoError(t, err)
	before := revision(t, root)

	for cause, c := range map[string]struct {
		code int
		args []string
	}{
		"already holds keys":           {terminal.BadArguments, []string{"--prefix", userPrefix + "taken/"}},
		"may not read and write":       {terminal.BadArguments, []string{"--prefix", "/bob/"}},
		"invalid user ID or password":  {terminal.NoConnection, []string{"--password", "wrong-" + password}},
		"give --user":                  {terminal.BadArguments, []string{"--user", "", "--password", ""}},
		"unknown authority":            {terminal.NoConnection, []string{"--cacert", ""}},
		"certificate":                  {terminal.NoConnection, []string{"--cert", "", "--key", ""}},
		"if the server uses TLS":       {terminal.NoConnection, []string{"--cacert", "", "--cert", "", "--key", ""}},
		"--report":                     {terminal.BadArguments, []string{"--report", t.TempDir()}},
		"holds no PEM certificate":     {terminal.BadArguments, []string{"--cacert", s.Key}},
		"--cert and --key go together": {terminal.BadArguments, []string{"--key", ""}},
	} {
		t.Run(cause, func(t *testing.T) {
			in := stress(t, c.code, append(s.args("--password", password), c.args...)...)
			in.refusal(t, cause)
			require.NotContains(t, in.stderr.String(), password)
		})
	}
	require.Equal(t, before, revision(t, root))
}

func TestTheEndpointsVariableAloneNeverAimsAtACluster(t *testing.T) {
	t.Parallel()
	address, connections := listen(t, hangUp)
	env := []string{"ETCDCTL_ENDPOINTS=" + address, "ETCDCTL_CACERT=missing.pem"}
	in := start(t, env, "--watches", "5", "--client", "watchstream", "--transport", "tcp").finish(t, 0)
	require.Contains(t, in.stderr.String(), "ignoring ETCDCTL_ENDPOINTS")
	start(t, env, "--endpoints", " , ").finish(t, terminal.BadArguments).refusal(t, "the list is empty")
	require.Zero(t, connections.Load())
}

func TestNoConnectionExitsTwo(t *testing.T) {
	t.Parallel()
	rude, connections := listen(t, hangUp)
	stress(t, terminal.NoConnection, "--endpoints", rude).refusal(t, "cannot connect to "+rude)
	require.Positive(t, connections.Load())

	mute, _ := listen(t, func(conn net.Conn) { t.Cleanup(func() { hangUp(conn) }) })
	stress(t, terminal.NoConnection, "--endpoints", mute, "--dial-timeout", "100ms").refusal(t, "no answer within --dial-timeout")
}

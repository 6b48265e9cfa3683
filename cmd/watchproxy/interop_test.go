//go:build interop

package main

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/embedtest"
)

// installed returns the path of something that make interop has installed.
func installed(t testing.TB, name string) string {
	dir := os.Getenv("INTEROP_BIN")
	require.NotEmpty(t, dir, "run these tests with make interop")
	return filepath.Join(dir, name)
}

func TestInteropEtcdctl(t *testing.T) {
	c := embedtest.Start(t, embedtest.WithAuth())
	proxy := start(t, "--endpoints", c.Endpoints()[0], "--advertise-client-url", "http://127.0.0.1:23790")
	etcdctl := func(line string) *exec.Cmd {
		args := []string{"--endpoints", proxy.Listen, "--user", embedtest.RootUser + ":" + embedtest.RootPassword}
		cmd := exec.CommandContext(bounded(t), installed(t, "etcdctl"), append(args, strings.Fields(line)...)...)
		cmd.Dir, cmd.Env = t.TempDir(), []string{"ETCDCTL_API=3", "PATH=" + os.Getenv("PATH")}
		return cmd
	}
	for _, step := range [][2]string{
		{"put /k one", "OK"},
		{"put /k two", "OK"},
		{"get /k", "two"},
		{"del /k", "1"},
		{"lease grant 60", "granted"},
		{"lock /lock echo held", "held"},
		{"member list", "http://127.0.0.1:23790"},
		{"endpoint health", "is healthy"},
		{"endpoint status", proxy.Listen},
		{"snapshot save backup", "Snapshot saved"},
		{"user list", "root"},
	} {
		out, err := etcdctl(step[0]).CombinedOutput()
		require.NoError(t, err, "%s: %s", step[0], out)
		require.Contains(t, string(out), step[1], step[0])
	}

	watch := etcdctl("watch --prev-kv --rev 1 /k")
	stdout, err := watch.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, watch.Start())
	defer watch.Wait()         //nolint:errcheck // it reports the kill
	defer watch.Process.Kill() //nolint:errcheck // it is ours, and still runs
	require.NoError(t, etcdctl("put /k three").Run())
	lines := bufio.NewScanner(stdout)
	for _, want := range strings.Split("PUT /k one PUT /k one /k two DELETE /k two /k  PUT /k three", " ") {
		require.True(t, lines.Scan())
		require.Equal(t, want, lines.Text())
	}
}

// With authentication on, the proxy has to take /version and alarms from a member's own pages, which
// embedtest does not serve.
func TestInteropJSONGateway(t *testing.T) {
	etcd := startMembers(t, freeAddresses(t, 2))[0]
	proxy := start(t, "--endpoints", etcd.address)
	python := exec.CommandContext(bounded(t), "/usr/bin/python3", "-B", "testdata/client.py", proxy.Listen)
	python.Env = []string{"PYTHONPATH=" + installed(t, "etcd3gw")}
	out, err := python.CombinedOutput()
	require.NoError(t, err, string(out))
	require.Equal(t, "passed\n", string(out))

	direct, proxied := newJSONClient(t, etcd.address, nil), newJSONClient(t, proxy.Listen, nil)
	direct.ok("/v3/auth/user/add", `{"name": "root", "password": "root"}`)
	direct.ok("/v3/auth/user/grant", `{"user": "root", "role": "root"}`)
	direct.ok("/v3/maintenance/alarm", `{"action": "ACTIVATE", "alarm": "NOSPACE", "memberID": 1}`)
	for _, auth := range []bool{false, true} {
		if auth {
			direct.ok("/v3/auth/enable", "{}")
		}
		for _, path := range []string{"/version", "/health", "/health?exclude=NOSPACE"} {
			wantCode, want := direct.ask(path, "")
			code, got := proxied.ask(path, "")
			require.JSONEq(t, want, got, "%s with authentication %t", path, auth)
			require.Equal(t, wantCode, code)
		}
	}
}

func TestInteropNode(t *testing.T) {
	proxy := start(t, "--endpoints", embedtest.Start(t).Endpoints()[0])
	node := exec.CommandContext(bounded(t), "node", "testdata/client.js", proxy.Listen)
	node.Env = append(os.Environ(), "NODE_PATH="+installed(t, "etcd3/node_modules"))
	out, err := node.CombinedOutput()
	require.NoError(t, err, string(out))
	require.Equal(t, "passed\n", string(out))
}

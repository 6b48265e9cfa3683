//go:build interop

package contract

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream"
)

// loggingServer runs a server until the test ends. It returns its address, and a function
// that counts the lines that it has logged. They may hold tokens, so none is shown.
func loggingServer(t *testing.T, name string) (addr string, lines func() int) {
	addr, peer := freeAddresses(t)
	args := []string{
		"--listen-client-urls=http://" + addr, "--advertise-client-urls=http://" + addr, "--listen-peer-urls=" + peer,
		"--initial-advertise-peer-urls=" + peer, "--initial-cluster=default=" + peer,
		"--heartbeat-interval=10", "--election-timeout=50", "--unsafe-no-fsync", "--bcrypt-cost=4", "--auth-token=" + jwtFor(t),
	}
	if name == "kine" {
		args = []string{"--listen-address=" + addr, "--metrics-bind-address=0"}
	}
	cmd := exec.Command(filepath.Join(os.Getenv("INTEROP_BIN"), name), args...)
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	cmd.Dir, cmd.Stdout, cmd.Stderr = t.TempDir(), log, log
	require.NoError(t, cmd.Start(), "run these tests with make interop")
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // it reports the kill
		_ = log.Close()
	})
	_, err = dial(t, clientv3.Config{Endpoints: []string{addr}}).Get(bounded(t), "/ready")
	require.NoError(t, err)
	return addr, func() int {
		text, err := os.ReadFile(log.Name())
		require.NoError(t, err)
		return strings.Count(string(text), "\n")
	}
}

// jwtFor asks for tokens that soon expire, however often they are used.
func jwtFor(t *testing.T) string {
	key := filepath.Join(t.TempDir(), "key")
	require.NoError(t, os.WriteFile(key, []byte("a key for this test"), 0o600))
	return "jwt,sign-method=HS256,ttl=3s,priv-key=" + key
}

func enableAuth(t *testing.T, addr string) {
	admin := dial(t, clientv3.Config{Endpoints: []string{addr}})
	for _, user := range []string{"root", "user"} {
		_, err := admin.UserAdd(bounded(t), user, "password")
		require.NoError(t, err)
		_, err = admin.RoleAdd(bounded(t), user)
		require.NoError(t, err)
		_, err = admin.RoleGrantPermission(bounded(t), user, "/k", "", clientv3.PermissionType(clientv3.PermRead))
		require.NoError(t, err)
		_, err = admin.UserGrantRole(bounded(t), user, user)
		require.NoError(t, err)
	}
	_, err := admin.AuthEnable(bounded(t))
	require.NoError(t, err)
}

func TestInteropNoServerLogsEveryCheck(t *testing.T) {
	const timeout, checks = 200 * time.Millisecond, 60
	each(t, []string{"etcd-3.4", "etcd-3.4 auth", "etcd-3.5", "etcd-3.5 auth", "kine"}, func(t *testing.T, server string) {
		t.Parallel()
		each(t, ourMakers, func(t *testing.T, m maker) {
			t.Parallel()
			name, auth := strings.CutSuffix(server, " auth")
			addr, lines := loggingServer(t, name)
			var sent meter
			cfg := clientv3.Config{Endpoints: []string{addr}, Logger: zap.NewNop()}
			if sent.option(&cfg); auth {
				enableAuth(t, addr)
				cfg.Username, cfg.Password = "user", "password"
			}
			cli := m.client(t, cfg, watchstream.WithStallTimeout(timeout), watchstream.WithCursorRefresh(timeout*5/2))
			cli.Watch(t.Context(), "/k")
			before := lines()
			sent.awaitChecks(t, checks, addr)
			t.Logf("%d lines for %d requests", lines()-before, sent.count(""))
			require.LessOrEqual(t, lines()-before, checks/4) // an expired token is refused a few times, ever more rarely
			requireNoAlarm(t, watcherOf(cli))
		})
	})
}

func TestInteropKineLogsNoChecksOfAClientWithNoWatch(t *testing.T) {
	t.Parallel()
	addr, lines := loggingServer(t, "kine")
	var sent meter
	cfg := clientv3.Config{Endpoints: []string{addr}, Logger: zap.NewNop()}
	sent.option(&cfg)
	before := lines()
	byNewClient.client(t, cfg, watchstream.WithStallTimeout(200*time.Millisecond))
	sent.awaitChecks(t, 20, addr)
	require.LessOrEqual(t, lines()-before, 2)
}

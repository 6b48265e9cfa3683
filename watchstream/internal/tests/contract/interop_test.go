//go:build interop

package contract

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3election/v3electionpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// With this tag, eachTarget uses the servers in $INTEROP_BIN in place of embedded ones.
func init() {
	servers = []server{
		{name: "etcd-3.4", external: true, start: func(t *testing.T) backend { return startEtcd(t, "etcd-3.4") }},
		{name: "etcd-3.5", external: true, start: func(t *testing.T) backend { return startEtcd(t, "etcd-3.5") }},
		{name: "kine", external: true, start: startKine},
	}
}

// hosts counts the loopback addresses that servers have been given.
var hosts atomic.Uint32

// freeAddresses is race-free only as long as nothing else on the machine takes the ports,
// so each server has a loopback address that no other test uses.
func freeAddresses(t *testing.T) (addr, peerURL string) {
	n := hosts.Add(1)
	host := net.IPv4(127, 34, byte(n/254), byte(n%254+1))
	var addrs [2]string
	for i := range addrs {
		l, err := net.Listen("tcp", host.String()+":0")
		require.NoError(t, err)
		defer func() { require.NoError(t, l.Close()) }() // the first is held, or the second could get its port
		addrs[i] = l.Addr().String()
	}
	return addrs[0], "http://" + addrs[1]
}

// spawn runs a server until the test ends, and waits for it to answer at addr.
func spawn(t *testing.T, addr, name string, args ...string) {
	dir := os.Getenv("INTEROP_BIN")
	require.NotEmpty(t, dir, "run these tests with make interop")
	var output bytes.Buffer
	cmd := exec.Command(filepath.Join(dir, name), args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = t.TempDir(), &output, &output
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait() // it reports the kill
		if t.Failed() {
			t.Logf("the end of %s's output:\n%s", name, output.Bytes()[max(0, output.Len()-1000):])
		}
	})
	eventually(t, name+" to listen", func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
	_, err := dial(t, clientv3.Config{Endpoints: []string{addr}}).Get(bounded(t), "/ready")
	require.NoError(t, err)
}

var watcherGauge = regexp.MustCompile(`(?m)^etcd_debugging_mvcc_watcher_total (\S+)$`)

func startEtcd(t *testing.T, name string, args ...string) backend {
	addr, peer := freeAddresses(t)
	spawn(t, addr, name, append(args,
		"--listen-client-urls=http://"+addr, "--advertise-client-urls=http://"+addr,
		"--listen-peer-urls="+peer, "--initial-advertise-peer-urls="+peer, "--initial-cluster=default="+peer,
		"--heartbeat-interval=10", "--election-timeout=50", "--unsafe-no-fsync", "--bcrypt-cost=4",
		"--experimental-watch-progress-notify-interval="+progressInterval.String())...)
	web := http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: patience}
	return backend{endpoint: addr, direct: addr, watchers: func() int {
		resp, err := web.Get("http://" + addr + "/metrics")
		require.NoError(t, err)
		defer func() { require.NoError(t, resp.Body.Close()) }()
		page, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		n, err := strconv.ParseFloat(string(watcherGauge.FindSubmatch(page)[1]), 64)
		require.NoError(t, err)
		return int(n)
	}}
}

func startKine(t *testing.T) backend {
	addr, _ := freeAddresses(t)
	spawn(t, addr, "kine", "--listen-address="+addr, "--metrics-bind-address=0", "--compact-interval=0",
		"--compact-min-retain=0", "--watch-progress-notify-interval="+progressInterval.String())
	return backend{endpoint: addr, direct: addr}
}

func TestInteropAnIdleStreamIsLeftAloneAndADeadOneReplaced(t *testing.T) {
	eachTarget(t, []string{"ours"}, nil, func(x *target) {
		const timeout = 1200 * time.Millisecond
		w := install(x.T, x.cli, watchstream.WithStallTimeout(timeout), watchstream.WithCursorRefresh(timeout/2))
		ch := w.Watch(x.Context(), "/k")
		x.put("/other", "")
		time.Sleep(3 * timeout)
		requireNoAlarm(x.T, w)
		x.link.Freeze()
		expect(x.T, ch, x.put("/k", ""))
	})
}

func TestInteropLocksAndElectionsPassThroughWatchproxy(t *testing.T) {
	t.Parallel()
	front := proxy.Start(t, []string{startEtcd(t, "etcd-3.5").endpoint}, serve.ProxyConfig{})
	cli, ctx := dial(t, clientv3.Config{Endpoints: []string{front.Endpoint}}), bounded(t)
	lease, err := cli.Grant(ctx, 60)
	require.NoError(t, err)
	lock, err := v3lockpb.NewLockClient(cli.ActiveConnection()).Lock(ctx, &v3lockpb.LockRequest{Name: []byte("/lock"), Lease: int64(lease.ID)})
	require.NoError(t, err)
	require.Contains(t, string(lock.Key), "/lock/")

	election := v3electionpb.NewElectionClient(cli.ActiveConnection())
	observed, err := election.Observe(ctx, &v3electionpb.LeaderRequest{Name: []byte("/e")})
	require.NoError(t, err)
	_, err = election.Campaign(ctx, &v3electionpb.CampaignRequest{Name: []byte("/e"), Lease: int64(lease.ID), Value: []byte("me")})
	require.NoError(t, err)
	leader, err := observed.Recv()
	require.NoError(t, err)
	require.Equal(t, "me", string(leader.Kv.Value))
}

func TestInteropAuth(t *testing.T) {
	t.Parallel()
	// 3.4.23 refuses a login that carries an expired token, and etcd's client always
	// sends it. So there nothing that the client does outlives its token.
	for name, tokenSeconds := range map[string]string{"etcd-3.4": "300", "etcd-3.5": "1"} {
		t.Run(name, func(t *testing.T) {
			addr := startEtcd(t, name, "--auth-token-ttl="+tokenSeconds).endpoint
			admin := dial(t, clientv3.Config{Endpoints: []string{addr}})
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			for _, user := range []string{"root", "user"} {
				_, err := admin.UserAdd(ctx, user, "password")
				require.NoError(t, err)
				_, err = admin.RoleAdd(ctx, user)
				require.NoError(t, err)
				_, err = admin.RoleGrantPermission(ctx, user, "/mine/", "/mine0", clientv3.PermissionType(clientv3.PermReadWrite))
				require.NoError(t, err)
				_, err = admin.UserGrantRole(ctx, user, user)
				require.NoError(t, err)
			}
			_, err := admin.AuthEnable(ctx)
			require.NoError(t, err)

			cli := dial(t, clientv3.Config{Endpoints: []string{addr}, Username: "user", Password: "password"})
			w := install(t, cli)
			old := w.Watch(ctx, "/mine/k")
			time.Sleep(5 * time.Second) // long enough for probes that this user may not make
			fresh := w.Watch(ctx, "/mine/k")
			require.Contains(t, fmt.Sprint(ending(t, w.Watch(ctx, "/theirs"))), "permission denied")
			rev := put(t, cli, "/mine/k", "")
			expect(t, old, rev)
			expect(t, fresh, rev)
			requireNoAlarm(t, w)
		})
	}
}

//go:build interop

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

const (
	configMaps = "/api/v1/namespaces/default/configmaps"
	adminToken = "admin-token"
	// requestTimeout is when a request to kube-apiserver counts as failed.
	requestTimeout = 3 * time.Second
)

// apiServer is a real kube-apiserver.
type apiServer struct {
	url       string
	transport *http.Transport
}

// startAPIServer returns once it is ready.
func startAPIServer(t testing.TB, address, etcdServers string) *apiServer {
	dir := t.TempDir()
	cert, tokens := selfSigned(t, filepath.Join(dir, "cert.pem"), ""), filepath.Join(dir, "tokens.csv")
	require.NoError(t, os.WriteFile(tokens, []byte(adminToken+",admin,admin,system:masters\n"), 0o600))
	host, port, err := net.SplitHostPort(address)
	require.NoError(t, err)
	spawn(t, installed(t, "kube-apiserver"), "--etcd-servers", etcdServers,
		"--bind-address", host, "--secure-port", port, "--advertise-address", host, "--endpoint-reconciler-type=none",
		"--tls-cert-file", cert, "--tls-private-key-file", cert, "--token-auth-file", tokens, "--service-cluster-ip-range=10.0.0.0/24",
		"--service-account-issuer=test", "--service-account-key-file", cert, "--service-account-signing-key-file", cert)

	cfg, err := terminal.ClientTLS("", cert, "", "")
	require.NoError(t, err)
	cfg.ServerName = "localhost"
	k := &apiServer{url: "https://" + address, transport: &http.Transport{TLSClientConfig: cfg, ForceAttemptHTTP2: true}}
	t.Cleanup(k.transport.CloseIdleConnections)
	require.Eventually(t, func() bool { return k.ready(t.Context()) && k.write(t.Context(), "first") }, startPatience, 4*pollInterval)
	return k
}

func (k *apiServer) send(ctx context.Context, method, path, body string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, method, k.url+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header = http.Header{"Authorization": {"Bearer " + adminToken}, "Content-Type": {"application/json"}}
	return k.transport.RoundTrip(request)
}

// status is 0 if no whole answer comes in time.
func (k *apiServer) status(ctx context.Context, method, path, body string) int {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	response, err := k.send(ctx, method, path, body)
	if err != nil {
		return 0
	}
	defer response.Body.Close() //nolint:errcheck // it has been read
	if _, err := io.Copy(io.Discard, response.Body); err != nil {
		return 0
	}
	return response.StatusCode
}

// write reports whether the object now exists. An attempt that timed out may have created it.
func (k *apiServer) write(ctx context.Context, name string) bool {
	code := k.status(ctx, http.MethodPost, configMaps, fmt.Sprintf(`{"metadata": {"name": %q}}`, name))
	return code == http.StatusCreated || code == http.StatusConflict
}

func (k *apiServer) list(ctx context.Context) bool {
	return k.status(ctx, http.MethodGet, configMaps+"?limit=10", "") == http.StatusOK
}

func (k *apiServer) ready(ctx context.Context) bool {
	return k.status(ctx, http.MethodGet, "/readyz", "") == http.StatusOK
}

// stopFollower freezes a member with its connections open, as a machine that hangs does.
func stopFollower(t testing.TB, members []member) {
	i := slices.IndexFunc(members, func(m member) bool { return m.shows(t.Context(), "/metrics", "\netcd_server_is_leader 0") })
	require.NotEqual(t, -1, i)
	require.NoError(t, members[i].Process.Signal(syscall.SIGSTOP))
}

func TestInteropKubeAPIServer(t *testing.T) {
	addresses, socket := freeAddresses(t, 7), "unix://"+filepath.Join(t.TempDir(), "etcd.sock")
	members := startMembers(t, addresses[1:])
	proxy := spawnProxy(t, socket, members)
	k := startAPIServer(t, addresses[0], socket)

	// kube-apiserver would end this watch if its own watch on etcd failed and it had to list again.
	ctx, cancel := context.WithTimeout(t.Context(), startPatience)
	defer cancel()
	watch, err := k.send(ctx, http.MethodGet, configMaps+"?watch=true", "")
	require.NoError(t, err)
	defer watch.Body.Close() //nolint:errcheck // nothing was written
	events := json.NewDecoder(watch.Body)
	expect := func(name string) {
		var event struct {
			Type   string
			Object struct{ Metadata struct{ Name string } }
		}
		require.NoError(t, events.Decode(&event))
		require.Equal(t, "ADDED "+name, event.Type+" "+event.Object.Metadata.Name)
	}
	expect("first")

	// Ten good rounds in a row cannot happen while every third call goes to a stopped member.
	settle := func(phase string) {
		for i, inARow := 0, 0; inARow < 10; i++ {
			name := fmt.Sprint(phase, "-", i)
			for !k.write(ctx, name) || !k.list(ctx) || !k.ready(ctx) {
				require.NoError(t, ctx.Err(), "kube-apiserver has not settled: %s", phase)
				inARow = 0
				time.Sleep(pollInterval)
			}
			expect(name)
			inARow++
		}
	}
	settle("well")
	stopFollower(t, members)
	settle("stopped")
	require.NoError(t, proxy.Process.Signal(syscall.SIGTERM))
	require.NoError(t, proxy.Wait())
	spawnProxy(t, socket, members)
	settle("restarted")
}

// BenchmarkKubeAPIServer counts the requests that fail in the 20 seconds after one of three members stops.
func BenchmarkKubeAPIServer(b *testing.B) {
	const (
		rounds   = 200
		interval = 100 * time.Millisecond
	)
	for _, route := range []string{"direct", "watchproxy"} {
		b.Run(route, func(b *testing.B) {
			addresses := freeAddresses(b, 8)
			members := startMembers(b, addresses[2:])
			etcdServers := endpointsOf(members)
			if route == "watchproxy" {
				spawnProxy(b, addresses[0], members)
				etcdServers = "http://" + addresses[0]
			}
			k := startAPIServer(b, addresses[1], etcdServers)
			stopFollower(b, members)

			var writes, lists, probes atomic.Int64
			var requests sync.WaitGroup
			count := func(failures *atomic.Int64, try func(context.Context) bool) {
				requests.Go(func() {
					if !try(b.Context()) {
						failures.Add(1)
					}
				})
			}
			// Requests start on time, so that those that hang do not hold back the others.
			ticks := time.Tick(interval)
			for i := range rounds {
				count(&writes, func(ctx context.Context) bool { return k.write(ctx, fmt.Sprint("object-", i)) })
				count(&lists, k.list)
				count(&probes, k.ready)
				<-ticks
			}
			requests.Wait()
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(rounds, "of-each")
			b.ReportMetric(float64(writes.Load()), "failed-writes")
			b.ReportMetric(float64(lists.Load()), "failed-lists")
			b.ReportMetric(float64(probes.Load()), "failed-probes")
		})
	}
}

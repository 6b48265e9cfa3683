package main

import (
	"bufio"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/version"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/embedtest"
)

// In base64, the key is "k".
const (
	putK   = `{"key": "aw==", "value": "dg=="}`
	watchK = `{"create_request": {"key": "aw=="}}`
)

type jsonClient struct {
	t         *testing.T
	url       string
	transport *http.Transport
	header    http.Header
}

func newJSONClient(t *testing.T, address string, cfg *tls.Config) *jsonClient {
	c := &jsonClient{t: t, url: "http://" + address, transport: &http.Transport{TLSClientConfig: cfg.Clone()}, header: make(http.Header)}
	if cfg != nil {
		c.url = "https://" + address
	}
	t.Cleanup(c.transport.CloseIdleConnections)
	return c
}

// send is a GET if there is no body.
func (c *jsonClient) send(path string, body io.Reader) (*http.Response, error) {
	method := http.MethodPost
	if body == nil {
		method = http.MethodGet
	}
	request, err := http.NewRequestWithContext(bounded(c.t), method, c.url+path, body)
	require.NoError(c.t, err)
	request.Header = c.header
	return c.transport.RoundTrip(request)
}

func (c *jsonClient) ask(path, body string) (int, string) {
	c.t.Helper()
	var r io.Reader
	if body != "" {
		r = strings.NewReader(body)
	}
	response, err := c.send(path, r)
	require.NoError(c.t, err)
	defer response.Body.Close() //nolint:errcheck // it has been read
	answer, err := io.ReadAll(response.Body)
	require.NoError(c.t, err)
	return response.StatusCode, string(answer)
}

func (c *jsonClient) ok(path, body string) string {
	c.t.Helper()
	code, answer := c.ask(path, body)
	require.Equal(c.t, http.StatusOK, code, answer)
	return answer
}

// watch returns a function that waits for the next response.
func (c *jsonClient) watch(requests io.Reader) func() string {
	response, err := c.send("/v3/watch", requests)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = response.Body.Close() })
	lines := bufio.NewReader(response.Body)
	return func() string {
		line, _ := lines.ReadString('\n') // the last has no end
		return line
	}
}

func TestJSONIsServedBesideGRPCAndItsWatchesAreShared(t *testing.T) {
	t.Parallel()
	c, cert := embedtest.Start(t), selfSigned(t, filepath.Join(t.TempDir(), "proxy.pem"), "")
	cfg, err := terminal.ClientTLS("", cert, cert, cert)
	require.NoError(t, err)
	plain := start(t, "--endpoints", c.Endpoints()[0])
	secure := start(t, "--endpoints", c.Endpoints()[0], "--cert-file", cert, "--key-file", cert, "--trusted-ca-file", cert)
	clients := []*jsonClient{newJSONClient(t, plain.Listen, nil), newJSONClient(t, secure.Listen, cfg), newJSONClient(t, secure.Listen, cfg)}
	clients[2].transport.ForceAttemptHTTP2 = true

	var watches []func() string
	for _, client := range clients {
		require.Contains(t, client.ok("/version", ""), fmt.Sprintf(`{"etcdserver":%q,"etcdcluster":"%s.0"`, version.Version, version.Cluster(version.Version)))
		require.JSONEq(t, `{"health": "true", "reason": ""}`, client.ok("/health", ""))
		require.Contains(t, client.ok("/v3beta/cluster/member/list", "{}"), `"clientURLs"`)
		next := client.watch(strings.NewReader(watchK))
		require.Contains(t, next(), `"created":true`)
		watches = append(watches, next)
	}

	// A load balancer that carries gRPC offers both versions of HTTP, as the last client did.
	cfg.NextProtos = []string{"h2", "http/1.1"}
	cli, err := c.NewClient(embedtest.Via(secure.Listen), func(config *clientv3.Config) { config.TLS = cfg })
	require.NoError(t, err)
	overGRPC := cli.Watch(bounded(t), "k")
	require.NoError(t, c.WaitWatchers(bounded(t), 2), "one for each proxy")
	clients[2].ok("/v3/kv/put", putK)
	require.Len(t, (<-overGRPC).Events, 1)
	for _, next := range watches {
		require.Contains(t, next(), `"value":"dg=="`)
	}

	cfg.NextProtos, cfg.Certificates = nil, nil
	_, err = newJSONClient(t, secure.Listen, cfg).send("/version", nil) //nolint:bodyclose // there is none
	require.Error(t, err, "a client without a certificate")
}

func TestJSONHasThePermissionsAndLimitsOfGRPC(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t, embedtest.WithAuth())
	proxy := start(t, "--endpoints", c.Endpoints()[0], "--max-send-bytes=1KiB", "--max-watches-per-stream=1", "--log-level=debug")
	client := newJSONClient(t, proxy.Listen, nil)
	refused := func(path, body string, wantCode int, want string) {
		t.Helper()
		code, answer := client.ask(path, body)
		require.Contains(t, answer, want)
		require.Equal(t, wantCode, code, answer)
	}
	refused("/v3/kv/put", putK, http.StatusBadRequest, `{"error":"etcdserver: user name is empty","code":3,"message":"etcdserver: user name is empty"}`)
	refused("/v3/watch", "]", http.StatusBadRequest, `{"error":{"code":3,"grpc_code":3,"http_code":400,"message":"malformed`)
	require.Contains(t, client.watch(strings.NewReader(watchK))(), "user name is empty")
	client.ok("/health", "")

	var login struct{ Token string }
	answer := client.ok("/v3/auth/authenticate", fmt.Sprintf(`{"name": %q, "password": %q}`, embedtest.RootUser, embedtest.RootPassword))
	require.NoError(t, json.Unmarshal([]byte(answer), &login))
	client.header.Set("Authorization", login.Token)
	client.ok("/v3/kv/put", putK)

	put := func(n int) string {
		return fmt.Sprintf(`{"key": "aw==", "value": %q}`, base64.StdEncoding.EncodeToString(make([]byte, n)))
	}
	client.ok("/v3/kv/put", put(1000))
	refused("/v3/kv/put", put(1100), http.StatusTooManyRequests, "larger than max")
	for _, path := range []string{"/v3/kv/put", "/v3/watch", "/v3/lease/keepalive"} {
		refused(path, put(60_000), http.StatusTooManyRequests, "larger than the proxy's limit")
		refused(path, `{"key": `, http.StatusBadRequest, "malformed request")
	}
	refused("/v3/watch", `{"create_request": {"key": "a secret!"}}`, http.StatusBadRequest, "malformed request")

	// The limit is for each message of a stream, which may follow the responses to earlier ones.
	requests, more := io.Pipe()
	defer more.Close() //nolint:errcheck // it is a pipe
	padded := strings.Repeat(" ", 40_000) + watchK
	next := client.watch(io.MultiReader(strings.NewReader(padded), requests))
	require.Contains(t, next(), `"created":true`)
	_, err := io.WriteString(more, padded)
	require.NoError(t, err)
	require.Contains(t, next(), "too many watches")
	_, err = io.WriteString(more, "]")
	require.NoError(t, err)
	require.Contains(t, next(), "malformed request")

	client.header = http.Header{"Authorization": {login.Token}, "Origin": {"http://page.test"}}
	refused("/v3/kv/put", putK, http.StatusForbidden, "Origin")
	log := proxy.kill(t)
	require.NotContains(t, log, "secret")
	require.NotContains(t, log, login.Token)
}

func TestHealthFollowsAlarmsAndTheQuorum(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t, embedtest.WithMembers(2))
	client := newJSONClient(t, start(t, "--endpoints", c.Endpoints()[0]).Listen, nil)
	await := func(reason string) {
		require.Eventually(t, func() bool {
			code, answer := client.ask("/health", "")
			return code == http.StatusServiceUnavailable && answer == `{"health":"false","reason":"`+reason+`"}`
		}, patience, pollInterval)
	}
	alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_NOSPACE, MemberID: c.Member(0).ID()}
	_, err := pb.NewMaintenanceClient(c.Client().ActiveConnection()).Alarm(bounded(t), alarm)
	require.NoError(t, err)
	await("ALARM NOSPACE")
	client.ok("/health?exclude=NOSPACE", "")

	c.Member(1).Stop()
	require.Eventually(t, func() bool { return c.Member(0).Server().Leader() == 0 }, patience, pollInterval)
	await("RAFT NO LEADER")
	client.ok("/health?exclude=NOSPACE&serializable=true", "")
}

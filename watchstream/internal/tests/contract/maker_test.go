package contract

import (
	"context"
	"os"
	"path"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/stats"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover"
)

// stallTimeout is the default of WithStallTimeout.
const stallTimeout = 2 * time.Second

// A maker is one way to make a client.
type maker string

const (
	byStock     maker = "stock"
	byNew       maker = "New"
	byNewClient maker = "NewClient"
)

// client returns a client that closes when the test ends.
func (m maker) client(t *testing.T, cfg clientv3.Config, opts ...watchstream.Option) *clientv3.Client {
	t.Helper()
	build := clientv3.New
	if m == byNewClient {
		build = func(cfg clientv3.Config) (*clientv3.Client, error) { return watchstream.NewClient(cfg, opts...) }
	}
	cli, err := build(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	if m == byNew {
		cli.ActiveConnection().Connect() // as 3.6 does by itself, and 3.7 only for the first call
		install(t, cli, opts...)
	}
	return cli
}

// connections returns how many a client with a watch has to that many endpoints.
func (m maker) connections(endpoints int) int64 {
	if m == byNew && endpoints > 1 { // it dials beside the client's own
		return int64(2 * endpoints)
	}
	return int64(endpoints)
}

func watcherOf(cli *clientv3.Client) *watchstream.Watcher { return cli.Watcher.(*watchstream.Watcher) }

var (
	ourMakers = []maker{byNew, byNewClient}
	// stockAndOurs is for a test that shows that the stock client does what is asked of ours.
	stockAndOurs = []maker{byStock, byNew, byNewClient}
	// stockAndNew is the same for a costly test of watches alone, which NewClient makes as New does.
	stockAndNew = []maker{byStock, byNew}
)

// eachMaker runs test in virtual time for each of our ways to make a client.
func eachMaker(t *testing.T, test func(*testing.T, maker)) { eachCase(t, ourMakers, test) }

func onlyInSoak(t *testing.T) {
	if os.Getenv("SOAK") == "" {
		t.Skip("it runs at full size: see make soak")
	}
}

// configOf returns the configuration that c would give a client.
func configOf(c *embedtest.Cluster, opts ...embedtest.ClientOption) clientv3.Config {
	config := c.ClientConfig()
	for _, opt := range opts {
		opt(&config)
	}
	return config
}

// links stand for a cluster's members, where only the way to them is to fail.
type links []*embedtest.Link

// linksTo returns n links, which lead to the members of c in turn.
func linksTo(t *testing.T, c *embedtest.Cluster, n int) (ls links) {
	for i := range n {
		ls = append(ls, newLink(t, c.Member(i%len(c.Members())).Endpoint()))
	}
	return ls
}

func (ls links) option(cfg *clientv3.Config) {
	cfg.Endpoints = nil
	for _, l := range ls {
		cfg.Endpoints = append(cfg.Endpoints, l.Endpoint())
	}
}

func (ls links) index(t *testing.T, endpoint string) int {
	t.Helper()
	i := slices.IndexFunc(ls, func(l *embedtest.Link) bool { return l.Endpoint() == endpoint })
	require.NotEqual(t, -1, i, "no link is at %q", endpoint)
	return i
}

// A request is a message that a client has sent.
type request struct {
	// method is the last part of its name, or for failover's own "check", "quorum read" or "announcements".
	method, to string
	ctx        context.Context
}

// meter records what clients put on the wire. An interceptor would miss second attempts.
type meter struct {
	connections atomic.Int64

	mu   sync.Mutex
	sent []request
	// began is where the latest call of each method went.
	began map[string]string
}

func (m *meter) option(cfg *clientv3.Config) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithStatsHandler(m))
}

func (m *meter) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	method := path.Base(info.FullMethodName)
	switch {
	case !isCheck(ctx) || method == "Status":
	case method == "Range":
		method = "quorum read"
	case info.FullMethodName == healthpb.Health_Watch_FullMethodName:
		method = "announcements"
	default:
		method = "check"
	}
	return context.WithValue(ctx, m, &request{method: method, ctx: ctx})
}

// isCheck reports whether ctx is that of a request that failover makes for itself.
func isCheck(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return len(md.Get(failover.CheckKey)) > 0
}

func (m *meter) HandleRPC(ctx context.Context, event stats.RPCStats) {
	m.mu.Lock()
	defer m.mu.Unlock()
	r := ctx.Value(m).(*request)
	switch event := event.(type) {
	case *stats.OutHeader:
		if r.to = event.RemoteAddr.String(); m.began == nil {
			m.began = make(map[string]string)
		}
		m.began[r.method] = r.to
	case *stats.OutPayload:
		m.sent = append(m.sent, *r)
	}
}

func (*meter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }

func (m *meter) HandleConn(_ context.Context, event stats.ConnStats) {
	if _, began := event.(*stats.ConnBegin); began {
		m.connections.Add(1)
	} else {
		m.connections.Add(-1)
	}
}

func (m *meter) reset() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sent = nil
}

// requests returns those of a method, or all for "".
func (m *meter) requests(method string) []request {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(m.sent), func(r request) bool { return method != "" && r.method != method })
}

func (m *meter) count(method string) int { return len(m.requests(method)) }

func (m *meter) countTo(method, endpoint string) (n int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range m.sent {
		if r.method == method && r.to == endpoint {
			n++
		}
	}
	return n
}

// latest waits for a request of the method, and returns where its latest call or stream went.
func (m *meter) latest(t *testing.T, method string) string {
	t.Helper()
	m.await(t, method)
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.began[method]
}

func (m *meter) await(t *testing.T, method string) {
	t.Helper()
	eventually(t, "a request of "+method, func() bool { return m.count(method) > 0 })
}

// awaitChecks waits until each endpoint has been checked n more times.
func (m *meter) awaitChecks(t *testing.T, n int, endpoints ...string) {
	t.Helper()
	want := make(map[string]int)
	for _, endpoint := range endpoints {
		want[endpoint] = m.countTo("check", endpoint) + n
	}
	for endpoint, n := range want {
		for seen := m.countTo("check", endpoint); seen < n; seen = m.countTo("check", endpoint) {
			eventually(t, "a check of "+endpoint, func() bool { return m.countTo("check", endpoint) > seen })
		}
	}
}

// awaitWorstMoment returns just after endpoint has answered a check, when a fault goes unseen for longest.
func (m *meter) awaitWorstMoment(t *testing.T, endpoint string) {
	t.Helper()
	m.await(t, "check")
	time.Sleep(250 * time.Millisecond) // past the checks of new connections, which belong to no round
	m.awaitChecks(t, 1, endpoint)
	time.Sleep(time.Millisecond) // for the answer, which takes a fraction of this in memory
}

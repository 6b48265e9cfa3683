package contract

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inprocess"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// progressInterval is how often the servers send the notices of WithProgressNotify.
const progressInterval = 200 * time.Millisecond

// A server is one way to reach one kind of server.
type server struct {
	name  string
	start func(*testing.T) backend
	// proxied is set if watches go through our proxy. It has the server's limits, and no others.
	proxied bool
	// external is set for a server in another process, which cannot run in virtual time.
	external bool
}

const watchproxy = "watchproxy"

func (s server) label() string {
	if s.proxied {
		return s.name + "+" + watchproxy
	}
	return s.name
}

// throughWatchproxy has eachTarget put our proxy in front of every real server.
func throughWatchproxy() {
	servers = slices.DeleteFunc(servers, func(s server) bool { return s.name == "inprocess" || s.name == "proxy" })
	for i := range servers {
		servers[i].proxied = true
	}
}

// backend is a server that runs.
type backend struct {
	// endpoint is where watches go, or "" for the cluster in this process.
	endpoint string
	cluster  *embedtest.Cluster
	// direct is where writes go.
	direct string
	// watchers is nil if the server cannot count them.
	watchers func() int
}

func startEmbedded(t *testing.T) backend {
	c := embedtest.Start(t, embedtest.WithConfig(func(cfg *embed.Config) {
		cfg.WatchProgressNotifyInterval = progressInterval
	}))
	endpoint := c.Member(0).Endpoint()
	return backend{endpoint: endpoint, direct: endpoint, cluster: c, watchers: c.Watchers}
}

var servers = []server{
	{name: "inprocess", start: func(t *testing.T) backend {
		b := startEmbedded(t)
		b.endpoint = ""
		return b
	}},
	{name: "tcp", start: startEmbedded},
	{name: "proxy", start: func(t *testing.T) backend {
		b := startEmbedded(t)
		proxy, err := b.cluster.NewProxy()
		require.NoError(t, err)
		b.endpoint = proxy.Endpoint()
		// The proxy has two watches of its own, to notice a lost leader.
		require.NoError(t, b.cluster.WaitWatchers(bounded(t), 2))
		b.watchers = func() int { return b.cluster.Watchers() - 2 }
		return b
	}},
}

// target is one client on one server.
type target struct {
	*testing.T
	backend
	server, client string

	// cli has the Watcher under test, and reaches the server through link, if by TCP.
	cli  *clientv3.Client
	link *embedtest.Link
	// ours is nil for the stock client.
	ours *watchstream.Watcher
	// store is for writes.
	store *clientv3.Client
}

// except lists where a test does not run, and why. A key is a server, a client,
// "client/server" or watchproxy.
type except map[string]string

var (
	onlyOurs   = []string{"ours", "twins", "riders"}
	allClients = append([]string{"stock"}, onlyOurs...)
)

// ridersPrefix is the shared prefix of the client "riders". The tests keep their keys under it.
const ridersPrefix = "/"

var takesRiders = map[string]bool{"inprocess": true, "tcp": true, "etcd-3.5": true}

// keep runs test on every server, with the stock client and with ours.
func keep(t *testing.T, skip except, test func(*target)) {
	eachTarget(t, allClients, skip, test)
}

// eachTarget runs test in virtual time, unless it is one of load or the server is external.
// Only tests of external servers run in parallel, because embedded ones share one count of watchers.
func eachTarget(t *testing.T, clients []string, skip except, test func(*target)) {
	if servers[0].external && !strings.HasPrefix(t.Name(), "TestLoad") { // load would starve the others
		t.Parallel()
	}
	eachTargetAlone(t, clients, skip, test)
}

// eachTargetAlone is eachTarget for a test that no other may run beside.
func eachTargetAlone(t *testing.T, clients []string, skip except, test func(*target)) {
	require.Regexp(t, "^Test(Keep|(Load)?OnAnyServer|Interop)", t.Name(), "the runs on other servers select tests by name")
	for _, s := range servers {
		for _, client := range clients {
			t.Run(s.label()+"/"+client, func(t *testing.T) {
				if why, ok := skip[watchproxy]; ok && s.proxied {
					t.Skip(why)
				}
				for _, key := range []string{s.name, client, client + "/" + s.name} {
					if why, ok := skip[key]; ok {
						t.Skip(why)
					}
				}
				if client == "riders" && !takesRiders[s.name] {
					t.Skip("only etcd's own answers allow riding")
				}
				run := func(t *testing.T) { test(newTarget(t, s, client)) }
				if s.external || strings.HasPrefix(t.Name(), "TestLoad") {
					run(t)
				} else {
					synctest.Test(t, run)
				}
			})
		}
	}
}

func newTarget(t *testing.T, s server, client string) *target {
	x := &target{T: t, backend: s.start(t), server: s.name, client: client}
	x.store = dial(t, clientv3.Config{Endpoints: []string{x.direct}})
	if s.proxied {
		x.endpoint = proxy.Start(t, []string{x.endpoint}, serve.ProxyConfig{}).Endpoint
	}
	var opts []watchstream.Option
	if client == "riders" {
		opts = append(opts, watchstream.WithSharedPrefix(ridersPrefix))
	}
	switch {
	case x.endpoint != "":
		x.link = newLink(t, x.endpoint)
		x.cli = dial(t, clientv3.Config{Endpoints: []string{x.link.Endpoint()}})
		if client != "stock" {
			x.ours = install(t, x.cli, opts...)
		}
	case client == "stock":
		x.cli = x.cluster.InProcessClient()
	default:
		x.cli = inprocess.NewClient(x.cluster.Member(0).Server(), opts...)
		x.ours = x.cli.Watcher.(*watchstream.Watcher)
		t.Cleanup(func() { _ = x.cli.Close() })
	}
	if client == "twins" {
		x.cli.Watcher = &twinning{Watcher: x.ours}
	}
	if client == "riders" {
		x.cli.Watcher = &twinning{Watcher: x.ours, wide: true}
	}
	return x
}

func dial(t *testing.T, cfg clientv3.Config) *clientv3.Client {
	cfg.Logger = zap.NewNop()
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(embedtest.Dial))
	cli, err := clientv3.New(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	return cli
}

// twinning opens a twin before every watch, so that each is a joiner. The twin
// defaces whatever it is entitled to. If wide is set it watches all of ridersPrefix, and so
// gets the events of every rider.
type twinning struct {
	clientv3.Watcher
	wide  bool
	twins sync.WaitGroup
	// closing keeps a late Watch from adding to twins while Close waits for them.
	closing sync.Mutex
}

func (w *twinning) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	twinKey, twinOpts := key, opts
	if w.wide {
		twinKey, twinOpts = ridersPrefix, []clientv3.OpOption{clientv3.WithPrefix(), clientv3.WithPrevKV()}
	}
	twin := w.Watcher.Watch(ctx, twinKey, twinOpts...)
	w.closing.Lock()
	w.twins.Go(func() {
		for resp := range twin {
			deface(&resp)
		}
	})
	w.closing.Unlock()
	return w.Watcher.Watch(ctx, key, opts...)
}

func (w *twinning) Close() error {
	w.closing.Lock()
	defer w.closing.Unlock()
	defer w.twins.Wait()
	return w.Watcher.Close()
}

func deface(resp *clientv3.WatchResponse) {
	resp.Header.Revision = -1
	for i, ev := range resp.Events {
		ev.Type = -1
		for _, kv := range []*mvccpb.KeyValue{ev.Kv, ev.PrevKv} {
			if kv != nil {
				clear(kv.Key)
				clear(kv.Value)
				kv.ModRevision, kv.Key, kv.Value = -1, append(kv.Key, '!'), nil
			}
		}
		resp.Events[i] = nil
	}
}

func (x *target) watch(key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	x.Helper()
	ch, _ := await(x.T, opening(x.Context(), x.cli, key, opts...))
	require.NotNil(x, ch)
	return ch
}

func (x *target) put(key, value string) int64 {
	x.Helper()
	return put(x.T, x.store, key, value)
}

// delete uses the one form that kine takes too.
func (x *target) delete(key string) int64 {
	x.Helper()
	stored, err := x.store.Get(bounded(x.T), key)
	require.NoError(x, err)
	unchanged := clientv3.Compare(clientv3.ModRevision(key), "=", stored.Kvs[0].ModRevision)
	resp, err := x.store.Txn(bounded(x.T)).If(unchanged).Then(clientv3.OpDelete(key)).Else(clientv3.OpGet(key)).Commit()
	require.NoError(x, err)
	return resp.Header.Revision
}

func (x *target) compact(rev int64) {
	x.Helper()
	_, err := x.store.Compact(bounded(x.T), rev, clientv3.WithCompactPhysical())
	require.NoError(x, err)
}

func (x *target) awaitWatchers(n int) {
	x.Helper()
	if x.client == "riders" {
		n = min(n, 1)
	}
	if x.watchers != nil {
		eventually(x.T, "the server's count of watchers", func() bool { return x.watchers() == n })
	}
}

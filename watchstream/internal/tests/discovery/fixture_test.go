package discovery

import (
	"context"
	"net/url"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/resolver"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/discovery"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience outlasts gRPC's longest wait between two attempts to connect.
const patience = 5 * time.Minute

func eventually(t *testing.T, check func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, patience, 50*time.Millisecond)
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// A kind is one way to make a client.
type kind struct {
	name, namespace string
	connect         func(clientv3.Config) (*clientv3.Client, error)
}

var (
	stock = kind{name: "stock", connect: clientv3.New}
	ours  = kind{name: "NewClient", connect: func(cfg clientv3.Config) (*clientv3.Client, error) { return watchstream.NewClient(cfg) }}
	kinds = []kind{stock, ours, {name: "namespaced", namespace: "tenant/", connect: ours.connect}}
)

// client returns a client and its warnings.
func (k kind) client(t *testing.T, endpoint string, opts ...embedtest.ClientOption) (*clientv3.Client, *observer.ObservedLogs) {
	core, logs := observer.New(zap.WarnLevel)
	cfg := clientv3.Config{
		Endpoints: []string{endpoint}, Logger: zap.New(core), DialOptions: []grpc.DialOption{grpc.WithContextDialer(embedtest.Dial)},
	}
	for _, opt := range opts {
		opt(&cfg)
	}
	cli, err := k.connect(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { _ = cli.Close() })
	if k.namespace != "" {
		cli.KV = namespace.NewKV(cli.KV, k.namespace)
		cli.Lease = namespace.NewLease(cli.Lease, k.namespace)
		cli.Watcher = namespace.NewWatcher(cli.Watcher, k.namespace)
	}
	return cli, logs
}

// linked returns a cluster and a link to its only member.
func linked(t *testing.T) (*embedtest.Cluster, *embedtest.Link) {
	cluster := embedtest.Start(t)
	link, err := cluster.Member(0).NewLink()
	require.NoError(t, err)
	return cluster, link
}

// cut begins an outage that Heal ends. Nothing that etcd sends meanwhile arrives afterwards.
func cut(link *embedtest.Link) {
	link.Blackhole()
	link.Drop()
}

func record(addr string) string { return `{"Op":0,"Addr":"` + addr + `","Metadata":null}` }

func put(t *testing.T, cluster *embedtest.Cluster, key, value string) {
	t.Helper()
	_, err := cluster.Client().Put(patient(t), key, value)
	require.NoError(t, err)
}

func remove(t *testing.T, cluster *embedtest.Cluster, key string) {
	t.Helper()
	_, err := cluster.Client().Delete(patient(t), key)
	require.NoError(t, err)
}

// backend starts a gRPC server.
func backend(t *testing.T) (addr string, stop func()) {
	listener, err := embedtest.Listen()
	require.NoError(t, err)
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return listener.Addr().String(), server.Stop
}

func newBuilder(t *testing.T, cli *clientv3.Client) resolver.Builder {
	builder, err := discovery.NewBuilder(cli)
	require.NoError(t, err)
	return builder
}

// dial connects to the service "svc".
func dial(t *testing.T, builder resolver.Builder) *grpc.ClientConn {
	conn, err := grpc.NewClient("etcd:///svc", grpc.WithResolvers(builder),
		grpc.WithContextDialer(embedtest.Dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// call returns the address of the backend that answered.
func call(ctx context.Context, conn *grpc.ClientConn) (string, error) {
	var from peer.Peer
	if _, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{}, grpc.Peer(&from)); err != nil {
		return "", err
	}
	return from.Addr.String(), nil
}

func reaches(t *testing.T, conn *grpc.ClientConn, want string) {
	t.Helper()
	ctx := patient(t)
	eventually(t, func(c *assert.CollectT) {
		got, err := call(ctx, conn)
		require.NoError(c, err)
		require.Equal(c, want, got)
	})
}

// A spy stands in for gRPC, and keeps what a resolver tells it.
type spy struct {
	resolver.ClientConn
	resolver.Resolver

	mu     sync.Mutex
	states [][]string
	err    error
}

func resolve(t *testing.T, builder resolver.Builder, target string) *spy {
	parsed, err := url.Parse(target)
	require.NoError(t, err)
	s := &spy{}
	s.Resolver, err = builder.Build(resolver.Target{URL: *parsed}, s, resolver.BuildOptions{})
	require.NoError(t, err)
	t.Cleanup(s.Close)
	return s
}

func (s *spy) UpdateState(state resolver.State) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	addrs := []string{}
	for _, endpoint := range state.Endpoints {
		addrs = append(addrs, endpoint.Addresses[0].Addr)
	}
	s.states = append(s.states, addrs)
	return nil
}

func (s *spy) ReportError(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.err = err
}

func (s *spy) told() ([][]string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.states), s.err
}

// has waits until the latest state is want, in any order, and returns all the states.
func (s *spy) has(t *testing.T, want ...string) (states [][]string) {
	t.Helper()
	eventually(t, func(c *assert.CollectT) {
		states, _ = s.told()
		require.NotEmpty(c, states)
		require.ElementsMatch(c, want, states[len(states)-1])
	})
	return states
}

func (s *spy) fails(t *testing.T, reason string) {
	t.Helper()
	eventually(t, func(c *assert.CollectT) {
		_, err := s.told()
		require.ErrorContains(c, err, reason)
	})
}

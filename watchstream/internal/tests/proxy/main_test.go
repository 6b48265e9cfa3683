package proxy

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

const (
	patience = 60 * time.Second
	kib      = 1 << 10
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// skipIfShort is for the tests whose names begin with TestLoad, and no others.
func skipIfShort(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("a load test")
	}
}

// rig is a cluster with a proxy in front of it.
type rig struct {
	*testing.T
	ctx     context.Context
	cluster *embedtest.Cluster
	proxy   *Proxy
}

func newRig(t *testing.T, opts ...watchstream.Option) *rig {
	return rigOf(t, embedtest.Start(t), serve.ProxyConfig{}, opts...)
}

func rigOf(t *testing.T, c *embedtest.Cluster, config serve.ProxyConfig, opts ...watchstream.Option) *rig {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return &rig{T: t, ctx: ctx, cluster: c, proxy: Start(t, c.Endpoints(), config, opts...)}
}

// client returns a stock client of the proxy.
func (r *rig) client(opts ...embedtest.ClientOption) *clientv3.Client {
	r.Helper()
	cli, err := r.cluster.NewClient(append([]embedtest.ClientOption{embedtest.Via(r.proxy.Endpoint)}, opts...)...)
	require.NoError(r, err)
	return cli
}

func (r *rig) link(to string) *embedtest.Link {
	link, err := embedtest.NewLink(to)
	require.NoError(r, err)
	r.Cleanup(func() { _ = link.Close() })
	return link
}

func (r *rig) put(key, value string) int64 {
	r.Helper()
	resp, err := r.cluster.Client().Put(r.ctx, key, value)
	require.NoError(r, err)
	return resp.Header.Revision
}

// fill writes n values of that size to key, and returns their revisions.
func (r *rig) fill(key string, n, size int) (revisions []int64) {
	for range n {
		revisions = append(revisions, r.put(key, strings.Repeat("v", size)))
	}
	return revisions
}

func (r *rig) eventually(what string, cond func(watchstream.Stats) bool) {
	r.Helper()
	for !cond(r.proxy.Watcher.Stats()) {
		require.NoError(r, r.ctx.Err(), "waiting for %s: %+v", what, r.proxy.Watcher.Stats())
		time.Sleep(10 * time.Millisecond)
	}
}

func (r *rig) next(ch clientv3.WatchChan) clientv3.WatchResponse {
	r.Helper()
	resp, open := <-ch // its context has a deadline
	require.True(r, open, "the channel was closed: %v", r.ctx.Err())
	return resp
}

// expect reads events, which must be those of the given revisions, and accepts no other response.
func (r *rig) expect(ch clientv3.WatchChan, revisions ...int64) {
	r.Helper()
	var got []int64
	for len(got) < len(revisions) {
		resp := r.next(ch)
		require.NoError(r, resp.Err())
		require.NotEmpty(r, resp.Events)
		for _, ev := range resp.Events {
			got = append(got, ev.Kv.ModRevision)
		}
	}
	require.Equal(r, revisions, got)
}

func (r *rig) dial(endpoint string, opts ...grpc.DialOption) *grpc.ClientConn {
	opts = append(opts, grpc.WithContextDialer(embedtest.Dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	conn, err := grpc.NewClient(endpoint, opts...)
	require.NoError(r, err)
	r.Cleanup(func() { _ = conn.Close() })
	return conn
}

// raw is a watch stream with no client around it. It takes in at most 64 KiB that have not been read.
type raw struct {
	*rig
	pb.Watch_WatchClient
	cancel context.CancelFunc
}

func (r *rig) raw(ctx context.Context, endpoint string) *raw {
	ctx, cancel := context.WithCancel(ctx)
	r.Cleanup(cancel)
	stream, err := pb.NewWatchClient(r.dial(endpoint, grpc.WithStaticStreamWindowSize(64*kib))).Watch(ctx)
	require.NoError(r, err)
	return &raw{r, stream, cancel}
}

func create(c *pb.WatchCreateRequest) *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: c}}
}

func watchOf(key string) *pb.WatchRequest { return create(&pb.WatchCreateRequest{Key: []byte(key)}) }

func cancelOf(id int64) *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{CancelRequest: &pb.WatchCancelRequest{WatchId: id}}}
}

func progress() *pb.WatchRequest {
	return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{ProgressRequest: &pb.WatchProgressRequest{}}}
}

func (s *raw) send(requests ...*pb.WatchRequest) {
	s.Helper()
	for _, req := range requests {
		require.NoError(s, s.Send(req))
	}
}

func (s *raw) recv() *pb.WatchResponse {
	s.Helper()
	resp, err := s.Recv()
	require.NoError(s, err)
	return resp
}

func (s *raw) ask(req *pb.WatchRequest) *pb.WatchResponse {
	s.Helper()
	s.send(req)
	return s.recv()
}

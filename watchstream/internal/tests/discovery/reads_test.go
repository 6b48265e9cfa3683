package discovery

import (
	"context"
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcdresolver "go.etcd.io/etcd/client/v3/naming/resolver"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/resolver"

	"github.com/watchstream/etcdwatch/watchstream/discovery"
)

// quietEtcd has one record, which never changes, and counts reads.
type quietEtcd struct {
	clientv3.KV
	clientv3.Watcher
	delay time.Duration // of each answer
	lost  int64         // how many reads get none
	reads atomic.Int64
}

func (e *quietEtcd) Get(ctx context.Context, _ string, _ ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	var answer <-chan time.Time
	if e.reads.Add(1) > e.lost {
		answer = time.After(e.delay)
	}
	select {
	case <-answer:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	return &clientv3.GetResponse{
		Header: &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: 2}, Count: 1,
		Kvs: []*mvccpb.KeyValue{{Key: []byte("svc/a"), Value: []byte(record("a")), CreateRevision: 2, ModRevision: 2, Version: 1}},
	}, nil
}

func (*quietEtcd) Watch(ctx context.Context, _ string, _ ...clientv3.OpOption) clientv3.WatchChan {
	ch := make(chan clientv3.WatchResponse)
	context.AfterFunc(ctx, func() { close(ch) })
	return ch
}

type newBuilderFunc = func(*clientv3.Client) (resolver.Builder, error)

// resolves waits for a resolver to find the record. It must report no error on the way, as gRPC would
// fail the calls that are waiting.
func (e *quietEtcd) resolves(t *testing.T, build newBuilderFunc) {
	cli := clientv3.NewCtxClient(t.Context())
	cli.KV, cli.Watcher = e, e
	builder, err := build(cli)
	require.NoError(t, err)
	s := resolve(t, builder, "etcd:///svc")
	s.has(t, "a")
	_, err = s.told()
	require.NoError(t, err)
}

// onBoth runs test on etcd's resolver and on ours, with a fake clock.
func onBoth(t *testing.T, test func(*testing.T, newBuilderFunc)) {
	for name, build := range map[string]newBuilderFunc{"theirs": etcdresolver.NewBuilder, "ours": discovery.NewBuilder} {
		t.Run(name, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { test(t, build) }) })
	}
}

func TestABusyEtcdIsListedOnce(t *testing.T) {
	onBoth(t, func(t *testing.T, build newBuilderFunc) {
		etcd := &quietEtcd{delay: 500 * time.Millisecond}
		etcd.resolves(t, build)
		require.EqualValues(t, 1, etcd.reads.Load())
	})
}

func TestCallsWaitForAnEtcdThatIsSlowToAnswer(t *testing.T) {
	onBoth(t, (&quietEtcd{delay: 15 * time.Second}).resolves)
}

func TestAListThatIsLostOnADeadLinkIsRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { (&quietEtcd{lost: 2}).resolves(t, discovery.NewBuilder) })
}

func TestAfterALongSilenceAListIsStillRepeatedEveryMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cli, etcd := clientv3.NewCtxClient(t.Context()), &quietEtcd{lost: math.MaxInt64}
		cli.KV, cli.Watcher = etcd, etcd
		resolve(t, newBuilder(t, cli), "etcd:///svc")
		time.Sleep(time.Hour)
		before := etcd.reads.Load()
		time.Sleep(10 * time.Minute)
		require.EqualValues(t, 10, etcd.reads.Load()-before)
	})
}

func TestAnIdleResolverReadsNothing(t *testing.T) {
	onBoth(t, func(t *testing.T, build newBuilderFunc) {
		etcd := new(quietEtcd)
		etcd.resolves(t, build)
		time.Sleep(time.Hour)
		require.EqualValues(t, 1, etcd.reads.Load())
	})
}

// leaderlessEtcd is a quietEtcd that has lost its quorum.
type leaderlessEtcd struct{ quietEtcd }

func (e *leaderlessEtcd) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	if clientv3.OpGet(key, opts...).IsSerializable() {
		return e.quietEtcd.Get(ctx, key, opts...)
	}
	// etcd's client repeats a failed read after 25 ms. One that requires a leader fails at once, and any other after 7 s.
	interval := 7 * time.Second
	if requiresLeader(ctx) {
		interval = 25 * time.Millisecond
	}
	for {
		e.reads.Add(1)
		select {
		case <-time.After(interval):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (e *leaderlessEtcd) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	if !requiresLeader(ctx) {
		return e.quietEtcd.Watch(ctx, key, opts...)
	}
	ch := make(chan clientv3.WatchResponse)
	close(ch)
	return ch
}

func requiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	return len(md.Get(rpctypes.MetadataRequireLeaderKey)) > 0
}

func TestAnEtcdWithoutALeaderGetsFewReads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cli, etcd := clientv3.NewCtxClient(t.Context()), new(leaderlessEtcd)
		cli.KV, cli.Watcher = etcd, etcd
		resolve(t, newBuilder(t, cli), "etcd:///svc").has(t, "a")
		time.Sleep(time.Minute)
		require.LessOrEqual(t, etcd.reads.Load(), int64(16))
	})
}

package discovery

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcdresolver "go.etcd.io/etcd/client/v3/naming/resolver"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/resolver"

	"github.com/watchstream/etcdwatch/embedtest"
)

// With a password, etcd's client logs in for each stream.
func TestResolversOnEtcdsClientOpenNoMoreStreamsThanEtcdsOwn(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const services = 3
		cluster := embedtest.Start(t)
		streams := func(name string, build func(*clientv3.Client) resolver.Builder) int64 {
			var opened atomic.Int64
			count := grpc.WithChainStreamInterceptor(func(
				ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
			) (grpc.ClientStream, error) {
				if strings.HasSuffix(method, "/Watch") {
					opened.Add(1)
				}
				return open(ctx, desc, conn, method, opts...)
			})
			cli, _ := stock.client(t, cluster.Endpoints()[0], func(cfg *clientv3.Config) { cfg.DialOptions = append(cfg.DialOptions, count) })
			builder := build(cli)
			for i := range services {
				service := fmt.Sprint(name, i)
				put(t, cluster, service+"/a", record("a"))
				s := resolve(t, builder, "etcd:///"+service)
				s.has(t, "a")
				put(t, cluster, service+"/a", record("b"))
				s.has(t, "b") // so it is watching
			}
			return opened.Load()
		}
		theirs := streams("theirs", func(cli *clientv3.Client) resolver.Builder {
			builder, err := etcdresolver.NewBuilder(cli)
			require.NoError(t, err)
			return builder
		})
		require.LessOrEqual(t, streams("ours", func(cli *clientv3.Client) resolver.Builder { return newBuilder(t, cli) }), theirs)
	})
}

// deafEtcd is a quietEtcd whose record changes after the first read, and whose first stream is dead.
type deafEtcd struct {
	quietEtcd
	mu      sync.Mutex
	streams []string // the metadata of each, as etcd's Watcher groups by that
}

func (e *deafEtcd) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	resp, err := e.quietEtcd.Get(ctx, key, opts...)
	if err == nil && !clientv3.OpGet(key, opts...).IsSerializable() {
		resp.Header.Revision = 3
	}
	return resp, err
}

func (e *deafEtcd) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	ch := make(chan clientv3.WatchResponse, 1)
	defer func() { context.AfterFunc(ctx, func() { close(ch) }) }() // after the send
	if clientv3.OpGet(key, opts...).Rev() < 0 {
		return ch
	}
	md, _ := metadata.FromOutgoingContext(ctx)
	e.mu.Lock()
	defer e.mu.Unlock()
	if !slices.Contains(e.streams, fmt.Sprint(md)) {
		e.streams = append(e.streams, fmt.Sprint(md))
	}
	if fmt.Sprint(md) != e.streams[0] {
		ch <- clientv3.WatchResponse{Events: []*clientv3.Event{{
			Kv: &mvccpb.KeyValue{Key: []byte("svc/a"), Value: []byte(record("b")), CreateRevision: 2, ModRevision: 3, Version: 2},
		}}}
	}
	return ch
}

func TestResolversLeaveADeadStreamTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cli, etcd := clientv3.NewCtxClient(t.Context()), new(deafEtcd)
		cli.KV, cli.Watcher = etcd, etcd
		spies := []*spy{resolve(t, newBuilder(t, cli), "etcd:///svc"), resolve(t, newBuilder(t, cli), "etcd:///svc")}
		for _, s := range spies {
			s.has(t, "a")
			s.ResolveNow(resolver.ResolveNowOptions{})
			s.has(t, "b")
		}
		require.Len(t, etcd.streams, 2)
	})
}

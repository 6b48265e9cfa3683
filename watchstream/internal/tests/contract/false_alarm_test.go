package contract

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// traffic counts what a client sends. The streams that carry checks are left out, but not their messages.
type traffic struct {
	calls, streams, messages atomic.Int64
}

func (tr *traffic) option(cfg *clientv3.Config) {
	cfg.DialOptions = append(cfg.DialOptions,
		grpc.WithChainUnaryInterceptor(func(
			ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
		) error {
			tr.calls.Add(1)
			return invoke(ctx, method, req, reply, cc, opts...)
		}),
		grpc.WithChainStreamInterceptor(func(
			ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
		) (grpc.ClientStream, error) {
			if !isCheck(ctx) {
				tr.streams.Add(1)
			}
			stream, err := open(ctx, desc, cc, method, opts...)
			return countedStream{stream, tr}, err
		}))
}

type countedStream struct {
	grpc.ClientStream
	traffic *traffic
}

func (s countedStream) SendMsg(m any) error {
	s.traffic.messages.Add(1)
	return s.ClientStream.SendMsg(m)
}

func requireNoAlarm(t *testing.T, w *watchstream.Watcher) {
	t.Helper()
	stats := w.Stats()
	require.Zero(t, stats.Reconnects)
	require.Zero(t, stats.Stalls)
}

func TestLongAHealthyIdleStreamIsLeftAloneAndCostsLittle(t *testing.T) {
	t.Parallel()
	for name, reach := range map[string]func(*testing.T) (*embedtest.Cluster, embedtest.ClientOption){
		"three members": func(t *testing.T) (*embedtest.Cluster, embedtest.ClientOption) {
			c := embedtest.Start(t, embedtest.WithMembers(3))
			return c, embedtest.Via(c.Endpoints()...)
		},
		"grpc-proxy": func(t *testing.T) (*embedtest.Cluster, embedtest.ClientOption) {
			c := embedtest.Start(t)
			proxy, err := c.NewProxy()
			require.NoError(t, err)
			return c, embedtest.Via(proxy.Endpoint())
		},
		"a user with one prefix": func(t *testing.T) (*embedtest.Cluster, embedtest.ClientOption) {
			c := embedtest.Start(t, embedtest.WithAuth())
			require.NoError(t, c.AddUser(bounded(t), "user", "password", "/mine/"))
			return c, embedtest.AsUser("user", "password")
		},
	} {
		inBubble(t, name, func(t *testing.T) {
			c, option := reach(t)
			var tr traffic
			_, w := connect(t, c, []embedtest.ClientOption{option, tr.option})
			ch := w.Watch(t.Context(), "/mine/k")
			for i := range 100 {
				w.Watch(t.Context(), fmt.Sprint("/mine/", i))
			}
			time.Sleep(time.Second) // in which the client finds its members
			began, before := time.Now(), tr.calls.Load()+tr.messages.Load()
			for range quietSpell / time.Second {
				put(t, c.Client(), "/other", "")
				time.Sleep(time.Second)
			}
			perSecond := float64(tr.calls.Load()+tr.messages.Load()-before) / time.Since(began).Seconds()
			require.LessOrEqual(t, perSecond, 1.25)
			require.Equal(t, int64(1), tr.streams.Load())
			requireNoAlarm(t, w)
			expect(t, ch, put(t, c.Client(), "/mine/k", "")) // and nothing before it
		})
	}
}

func TestASlowLinkIsNoStall(t *testing.T) {
	t.Parallel()
	for name, load := range map[string]struct{ writes, size int }{
		"one huge response": {1, 1400 << 10},
		"a long catch-up":   {3500, 350},
	} {
		inBubble(t, name, func(t *testing.T) {
			c := embedtest.Start(t)
			link := newLink(t, c.Member(0).Endpoint())
			_, w := connect(t, c, via(link.Endpoint()))
			start := put(t, c.Client(), "/other", "")
			fillStore(c, "/k", load.writes, load.size)

			link.SetRate(80 << 10) // which makes either take longer than quietSpell
			events(t, w.Watch(t.Context(), "/k", clientv3.WithRev(start)), load.writes)
			requireNoAlarm(t, w)
		})
	}
}

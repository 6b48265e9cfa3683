package informer

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
)

// countStreams keeps the number of a client's open gRPC streams in n.
func countStreams(n *atomic.Int64) embedtest.ClientOption {
	count := func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		n.Add(1)
		context.AfterFunc(ctx, func() { n.Add(-1) })
		return open(ctx, desc, cc, method, opts...)
	}
	return func(cfg *clientv3.Config) {
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(count))
	}
}

func TestAReadBetweenTwoWatchesLeavesNoStreamOpen(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		var streams atomic.Int64
		tap := newTap(f.client(stock, countStreams(&streams)))
		paused, resume := tap.pause(barrierRead, 1)
		inf := f.start(tap.client())
		defer resume()
		tap.inject <- failure
		<-paused // The owner is checking the cluster before it watches again.
		f.until("the watch's stream is closed", func() bool { return streams.Load() == 0 })

		f.reach(inf, f.write(elsewhere))
		require.Zero(t, tap.progressRequests.Load())
		f.until("the probe's stream is closed", func() bool { return streams.Load() == 0 })
	})
}

func TestStoppingAsTheWatchOpensLeavesNoStreamOpen(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := namespacedFixture(t)
		var streams atomic.Int64
		cli := f.client(kind, countStreams(&streams))
		for range 20 {
			f.start(cli).Stop()
		}
		f.until("every stream is closed", func() bool { return streams.Load() == 0 })
	})
}

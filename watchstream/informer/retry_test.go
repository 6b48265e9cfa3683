package informer_test

// These tests script the server, so that minutes of failure can pass in the
// time of a synctest bubble.

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// broken is an empty server whose every watch is compacted at once.
type broken struct {
	clientv3.KV
	clientv3.Watcher
	// fail, if it returns an error, fails the nth read.
	fail  func(ctx context.Context, n int64) error
	reads atomic.Int64
	// silent makes new watches stay open instead.
	silent atomic.Bool
}

func (b *broken) Get(ctx context.Context, _ string, _ ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return &clientv3.GetResponse{}, b.fail(ctx, b.reads.Add(1))
}

func (b *broken) Watch(context.Context, string, ...clientv3.OpOption) clientv3.WatchChan {
	watch := make(chan clientv3.WatchResponse, 1)
	if !b.silent.Load() {
		watch <- clientv3.WatchResponse{Canceled: true, CompactRevision: 1}
	}
	return watch
}

func (b *broken) start(t *testing.T, opts ...informer.Option) *informer.Informer {
	inf, err := informer.New(t.Context(), &clientv3.Client{KV: b, Watcher: b}, "p/", opts...)
	require.NoError(t, err)
	t.Cleanup(inf.Stop)
	return inf
}

func TestListsBackOffAndNeverGiveUp(t *testing.T) {
	for name, err := range map[string]error{"the watch is compacted": nil, "the list is compacted": rpctypes.ErrCompacted} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := &broken{fail: func(context.Context, int64) error { return err }}
				server.start(t)
				time.Sleep(time.Minute)
				// Seven short waits, and then from 2.5 to 5 s each.
				require.InDelta(t, 25, server.reads.Load(), 8)
			})
		})
	}
}

func TestARequestThatHangsOnADeadLinkIsRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &broken{fail: func(ctx context.Context, n int64) error {
			if n == 1 {
				<-ctx.Done()
			}
			return ctx.Err()
		}}
		ctx, cancel := context.WithTimeout(t.Context(), 11*time.Second)
		defer cancel()
		require.NoError(t, server.start(t).WaitSynced(ctx))
	})
}

func TestAWaitThatRunsOutNamesTheLastFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &broken{fail: func(context.Context, int64) error { return rpctypes.ErrNoLeader }}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		err := server.start(t).WaitSynced(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "no leader")
	})
}

func TestAnEtcdWithoutALeaderIsNotFloodedWithReads(t *testing.T) {
	for name, listed := range map[string]int64{"before the first list": 0, "after it": 1} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var sent atomic.Int64
				server := &broken{fail: func(ctx context.Context, n int64) error {
					if n <= listed {
						return nil
					}
					if md, _ := metadata.FromOutgoingContext(ctx); len(md.Get(rpctypes.MetadataRequireLeaderKey)) > 0 {
						sent.Add(100) // as often as etcd's client tries
						return rpctypes.ErrNoLeader
					}
					sent.Add(1)
					time.Sleep(7 * time.Second)
					return rpctypes.ErrTimeout
				}}
				server.silent.Store(true)
				server.start(t)
				time.Sleep(10 * time.Minute)
				require.Less(t, sent.Load(), int64(200))
			})
		})
	}
}

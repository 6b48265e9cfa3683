package contract

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/embedtest"
)

// eachClient runs test on a client of its own making, with either Watcher.
func eachClient(t *testing.T, test func(t *testing.T, prepare func(*clientv3.Client))) {
	t.Parallel()
	inBubble(t, "stock", func(t *testing.T) {
		test(t, func(*clientv3.Client) {})
	})
	inBubble(t, "ours", func(t *testing.T) {
		test(t, func(cli *clientv3.Client) { install(t, cli) })
	})
}

type callerKey struct{}

func TestKeepStreamsAreGroupedByMetadataAndKeepTheFirstValues(t *testing.T) {
	eachClient(t, func(t *testing.T, prepare func(*clientv3.Client)) {
		c := embedtest.Start(t)
		var mu sync.Mutex
		var streams []context.Context
		cli, err := c.NewClient(func(cfg *clientv3.Config) {
			cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(func(
				ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
			) (grpc.ClientStream, error) {
				mu.Lock()
				defer mu.Unlock()
				if !isCheck(ctx) {
					streams = append(streams, ctx)
				}
				return open(ctx, desc, cc, method, opts...)
			}))
		})
		require.NoError(t, err)
		prepare(cli)
		as := func(caller string, pairs ...string) context.Context {
			return metadata.AppendToOutgoingContext(context.WithValue(t.Context(), callerKey{}, caller), pairs...)
		}

		first, cancel := context.WithTimeout(as("first", "a", "1", "b", "2"), time.Hour)
		gone := cli.Watch(first, "/k")
		same := cli.Watch(as("second", "b", "2", "a", "1"), "/k")
		other := cli.Watch(as("third", "a", "1"), "/k")
		cancel()
		expectClosed(t, gone)
		rev := put(t, cli, "/k", "")
		expect(t, same, rev)
		expect(t, other, rev)

		mu.Lock()
		defer mu.Unlock()
		require.Len(t, streams, 2)
		require.Equal(t, "first", streams[0].Value(callerKey{}))
		require.Equal(t, "third", streams[1].Value(callerKey{}))
		_, hasDeadline := streams[0].Deadline()
		require.False(t, hasDeadline)
	})
}

func TestKeepOnlyRequireLeaderEndsWithoutALeader(t *testing.T) {
	eachClient(t, func(t *testing.T, prepare func(*clientv3.Client)) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		cli, err := c.NewClient(embedtest.Via(c.Member(0).Endpoint()))
		require.NoError(t, err)
		prepare(cli)
		old := put(t, cli, "/k", "")
		strict, plain := cli.Watch(clientv3.WithRequireLeader(t.Context()), "/k"), cli.Watch(t.Context(), "/k")

		c.Member(0).Partition()
		requireSame(t, rpctypes.ErrNoLeader, ending(t, strict))
		requireSame(t, rpctypes.ErrNoLeader, ending(t, cli.Watch(clientv3.WithRequireLeader(t.Context()), "/k")))
		expect(t, cli.Watch(t.Context(), "/k", clientv3.WithRev(old)), old)

		c.Member(0).Heal()
		expect(t, plain, putSomehow(t, c.Client()))
	})
}

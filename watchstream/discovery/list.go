package discovery

import (
	"context"
	"errors"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// list reads the records as etcd's resolver does, in one request that needs no quorum. It returns a
// KV from which an informer takes them as its first list.
//
// Silence is not an error, because gRPC would fail the calls that are content to wait.
func (f *follower) list(ctx context.Context) (clientv3.KV, error) {
	kv := &listedKV{KV: f.cli.KV}
	// The next attempt may find a better member. It gets longer, in case the link is slow and not dead.
	for patience := attemptTimeout; ; patience *= 2 {
		attempt, cancel := context.WithTimeout(ctx, patience)
		resp, err := f.cli.Get(attempt, f.prefix, clientv3.WithPrefix(), clientv3.WithSerializable())
		cancel()
		switch code := status.Code(err); {
		case err == nil:
			kv.first.Store(resp)
			return kv, nil
		case code == codes.ResourceExhausted: // too large for one message, and the informer reads in pages
			return kv, nil
		case code != codes.DeadlineExceeded && !errors.Is(err, context.DeadlineExceeded):
			return nil, err
		}
		f.log.Warn("etcd did not answer; asking again", zap.String("prefix", f.prefix), zap.Duration("waited", patience))
	}
}

// listedKV is the KV of a resolver's informer. It answers the first Get with first, if that is set.
type listedKV struct {
	clientv3.KV
	first atomic.Pointer[clientv3.GetResponse]
}

func (kv *listedKV) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	if resp := kv.first.Swap(nil); resp != nil {
		return resp, nil
	}
	return kv.KV.Get(wire.WithoutRequireLeader(ctx), key, opts...)
}

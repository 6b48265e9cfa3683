package discovery

import (
	"context"
	"errors"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// list reads the records as etcd's resolver does, in one request that needs no quorum. It returns a
// KV from which an informer takes them as its first list.
//
// Silence is not an error, because gRPC would fail the calls that are content to wait.
func (f *follower) list(ctx context.Context) (clientv3.KV, error) {
	// The next attempt may find a better member. It gets longer, in case the link is slow and not dead.
	for patience := attemptTimeout; ; patience *= 2 {
		attempt, cancel := context.WithTimeout(ctx, patience)
		resp, err := f.cli.Get(attempt, f.prefix, clientv3.WithPrefix(), clientv3.WithSerializable())
		cancel()
		switch code := status.Code(err); {
		case err == nil:
			kv := &listedKV{KV: f.cli.KV}
			kv.first.Store(resp)
			return kv, nil
		case code == codes.ResourceExhausted: // too large for one message, and the informer reads in pages
			return f.cli.KV, nil
		case code != codes.DeadlineExceeded && !errors.Is(err, context.DeadlineExceeded):
			return nil, err
		}
		f.log.Warn("etcd did not answer; asking again", zap.String("prefix", f.prefix), zap.Duration("waited", patience))
	}
}

// listedKV answers its first Get with a response that it already has.
type listedKV struct {
	clientv3.KV
	first atomic.Pointer[clientv3.GetResponse]
}

func (kv *listedKV) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	if resp := kv.first.Swap(nil); resp != nil {
		return resp, nil
	}
	return kv.KV.Get(ctx, key, opts...)
}

package discovery

import (
	"context"
	"errors"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// maxListTimeout bounds how long a list that is lost on a dead link keeps a resolver without addresses.
const maxListTimeout = time.Minute

// list reads the records as etcd's resolver does, in one request that needs no quorum. It returns nil
// if they are too large for one message, and so leaves them to the mirror, which reads in pages.
//
// Silence is not an error, because gRPC would fail the calls that are content to wait.
func (f *follower) list(ctx context.Context) (*clientv3.GetResponse, error) {
	// The next attempt may find a better member. It gets longer, in case the link is slow and not dead.
	for patience := attemptTimeout; ; patience = min(2*patience, maxListTimeout) {
		attempt, cancel := context.WithTimeout(ctx, patience)
		resp, err := f.cli.Get(attempt, f.prefix, clientv3.WithPrefix(), clientv3.WithSerializable())
		cancel()
		switch code := status.Code(err); {
		case err == nil:
			return resp, nil
		case code == codes.ResourceExhausted:
			return nil, nil
		case code != codes.DeadlineExceeded && !errors.Is(err, context.DeadlineExceeded):
			return nil, err
		}
		f.log.Warn("etcd did not answer; asking again", zap.String("prefix", f.prefix), zap.Duration("waited", patience))
	}
}

package clientcompat

import (
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// NoRetry returns the call options with which etcd's client makes one attempt at a call: it
// neither logs a failure nor meets a refused token with a login. They are private, but the
// client gives them to its keep-alive stream, so one is made to hand them over.
var NoRetry = sync.OnceValue(func() []grpc.CallOption {
	cli := clientv3.NewCtxClient(context.Background(), clientv3.WithZapLogger(zap.NewNop()))
	defer cli.Close() //nolint:errcheck // it reports that its context has ended
	spy := leaseSpy{opts: make(chan []grpc.CallOption, 1)}
	cli.Lease = clientv3.NewLeaseFromLeaseClient(spy, cli, 0)
	if _, err := cli.KeepAlive(context.Background(), clientv3.NoLease); err != nil {
		return nil
	}
	return <-spy.opts
})

type leaseSpy struct {
	pb.LeaseClient
	opts chan []grpc.CallOption
}

func (s leaseSpy) LeaseKeepAlive(ctx context.Context, opts ...grpc.CallOption) (pb.Lease_LeaseKeepAliveClient, error) {
	s.opts <- opts
	<-ctx.Done()
	return nil, ctx.Err()
}

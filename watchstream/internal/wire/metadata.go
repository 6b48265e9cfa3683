package wire

import (
	"context"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"
)

// InformerKey is the metadata by which an informer gets a stream of its own from etcd's
// Watcher. Ours keeps watches apart by other means, and gives all informers one stream.
const InformerKey = "watchstream-informer"

// WithoutRequireLeader undoes clientv3.WithRequireLeader. While there is no leader, a read that
// requires one fails at once, and etcd's client repeats it 40 times a second. Any other waits in etcd.
func WithoutRequireLeader(ctx context.Context) context.Context {
	md, _ := metadata.FromOutgoingContext(ctx)
	md.Delete(rpctypes.MetadataRequireLeaderKey)
	return metadata.NewOutgoingContext(ctx, md)
}

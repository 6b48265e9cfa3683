package discovery

import (
	"context"
	"strconv"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// sharingWatcher puts the watches of a client's resolvers on one gRPC stream. On etcd's own Watcher
// each informer would open its own, and with a password each stream costs etcd a login.
//
// The first watches of all resolvers share a stream, and so do the second, and so on. A watch that
// replaces a dead one thus leaves its stream, and resolvers that fail together move together. None
// shares with the caller's watches, which would see the answers to its progress requests.
type sharingWatcher struct {
	clientv3.Watcher

	mu      sync.Mutex
	latest  string // the informer's name for the stream of its latest watch
	watches int
}

func (w *sharingWatcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	// The informer's probe is there to be refused, and etcd's Watcher would pass that on to the whole stream.
	if probe := clientv3.OpGet(key, opts...).Rev() < 0; !probe {
		ctx = w.share(ctx)
	}
	return w.Watcher.Watch(ctx, key, opts...)
}

func (w *sharingWatcher) RequestProgress(ctx context.Context) error {
	return w.Watcher.RequestProgress(w.share(ctx))
}

// share renames the stream that ctx asks for.
func (w *sharingWatcher) share(ctx context.Context) context.Context {
	md, _ := metadata.FromOutgoingContext(ctx)
	names := md[wire.InformerKey]
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(names) == 0 || ctx.Err() != nil { // a late request for a watch that has ended must not count as a new one
		return ctx
	}
	if names[0] != w.latest {
		w.latest = names[0]
		w.watches++
	}
	md.Set(wire.InformerKey, "discovery-"+strconv.Itoa(w.watches))
	return metadata.NewOutgoingContext(ctx, md)
}

package mirror

import (
	"context"
	"strconv"
	"sync/atomic"

	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/core"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// onStream makes etcd's Watcher use a gRPC stream that only contexts with that name share. etcd answers
// a progress request to every watch on the stream, and not at all while one of them is catching up, so
// a mirror must not share with the caller's other watches. watchstream's Watcher solves both itself, and
// puts all mirrors on one stream.
func onStream(ctx context.Context, name string) context.Context {
	return metadata.AppendToOutgoingContext(core.WithPrivateProgress(ctx), wire.InformerKey, name)
}

var uniqueStreams atomic.Uint64

// uniqueStream returns a name that no other stream has.
func uniqueStream() string { return strconv.FormatUint(uniqueStreams.Add(1), 10) }

// streamNames names the stream of each watch of one mirror.
//
// The first watches of all mirrors with a shared name share a stream, and so do the second, and so on.
// A watch that replaces a dead one thus leaves its stream, and mirrors that fail together move together.
type streamNames struct {
	shared  string
	watches int
}

func (n *streamNames) next() string {
	if n.shared == "" {
		return uniqueStream()
	}
	n.watches++
	return n.shared + "-" + strconv.Itoa(n.watches)
}

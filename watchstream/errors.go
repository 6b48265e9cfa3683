package watchstream

import (
	"errors"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// ErrClusterChanged ends the watches of a cluster that was restored to an earlier revision, or
// replaced by another at the same address. The revisions that they delivered mean nothing in the new
// history: read the keys again, and watch from that read. Test for it with [errors.Is].
var ErrClusterChanged = wire.ErrClusterChanged

var (
	errNilClient    = errors.New("watchstream: the client is nil: pass the result of clientv3.New")
	errNoConnection = errors.New("watchstream: the client has no gRPC connection: use inprocess.NewClient " +
		"for a server in this process, or NewFromWatchClient for any other transport")
	errNilWatchClient = errors.New("watchstream: the WatchClient is nil: pass etcdserverpb.NewWatchClient(conn)")
)

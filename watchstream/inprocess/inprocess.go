// Package inprocess makes a client for an etcd server in the same process, with a
// [watchstream.Watcher]. It is a package of its own because it links etcd's server.
package inprocess

import (
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"go.etcd.io/etcd/server/v3/proxy/grpcproxy/adapter"

	"github.com/watchstream/etcdwatch/watchstream"
)

// NewClient replaces v3client.New. The client's Watcher is a *[watchstream.Watcher],
// which logs to the server's logger unless an option says otherwise.
//
// If an option is invalid, every watch ends with an error that says so. NewClient
// panics if server is nil.
func NewClient(server *etcdserver.EtcdServer, opts ...watchstream.Option) *clientv3.Client {
	if server == nil {
		panic("inprocess: the server is nil: pass the Server field of the result of embed.StartEtcd")
	}
	cli := v3client.New(server)
	wc := adapter.WatchServerToWatchClient(v3rpc.NewWatchServer(server))
	opts = append([]watchstream.Option{watchstream.WithLogger(cli.GetLogger())}, opts...)
	cli.Watcher = watchstream.NewFromWatchClient(wc, opts...)
	return cli
}

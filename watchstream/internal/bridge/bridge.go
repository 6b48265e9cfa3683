// Package bridge lets other packages of this module see what a Watcher does not export.
package bridge

import (
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/core"
	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
)

// PoolOf returns the streams of w, which must be a *watchstream.Watcher, and through them its
// members. Package watchstream sets it.
var PoolOf func(w clientv3.Watcher) *core.Pool

// SourceOf returns what a server needs to make watches through w. Package watchstream sets it.
var SourceOf func(w clientv3.Watcher) delivery.Source

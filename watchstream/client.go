package watchstream

import (
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/members"
)

// NewClient is [clientv3.New] with a [Watcher] installed, and with every call kept away
// from members that are silent, have no leader or stay behind. Closing the client closes
// the Watcher.
//
// Within 5 s of such a fault, new calls go elsewhere, lease keep-alives move, and reads in
// flight are made again. A write is never sent twice: on a silent member it fails with
// gRPC's Unavailable, as it would on a broken connection. With no member that is well,
// calls go to all of them.
//
// The client has a gRPC balancer of its own, which takes the place of any service config
// in cfg.DialOptions.
func NewClient(cfg clientv3.Config, opts ...Option) (*clientv3.Client, error) {
	s, err := newSettings(opts)
	if err != nil {
		return nil, err
	}
	cli, reach, err := members.Connect(cfg, s.timing, streamOptions)
	if err != nil {
		return nil, err
	}
	_ = cli.Watcher.Close() // the stock one, which has no watch to fail
	cli.Watcher = watcherFor(cli, s, reach)
	return cli, nil
}

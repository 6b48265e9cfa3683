package scenario

import (
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream"
)

// newWatchstreamClient returns a client with watchstream's Watcher installed.
func newWatchstreamClient(cfg clientv3.Config) (*clientv3.Client, error) {
	cli, err := clientv3.New(cfg)
	if err != nil {
		return nil, err
	}
	w, err := watchstream.New(cli)
	if err != nil {
		return nil, errors.Join(err, cli.Close())
	}
	cli.Watcher = w
	return cli, nil
}

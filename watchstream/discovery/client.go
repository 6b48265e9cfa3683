package discovery

import (
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

var errClientClosed = errors.New("the etcd client was closed")

// lifeOf returns a context that ends when cli is closed, and cli's logger. A Client that
// was put together by hand has neither.
func lifeOf(cli *clientv3.Client) (context.Context, *zap.Logger) {
	if cli.Ctx() == nil {
		return context.Background(), zap.NewNop()
	}
	return cli.Ctx(), cli.GetLogger().Named("discovery")
}

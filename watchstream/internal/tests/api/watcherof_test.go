package api

import (
	"context"
	"runtime"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inprocess"
)

// patience is how long a test waits for what must happen.
const patience = time.Minute

type (
	hidden = clientv3.Watcher
	// opaque is a wrapper that cannot be looked into.
	opaque struct{ hidden }
)

func TestWatcherOfSeesThroughWrappers(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t)
	cfg := clientv3.Config{Endpoints: c.Client().Endpoints(), Logger: zap.NewNop()}
	made, err := watchstream.NewClient(cfg)
	require.NoError(t, err)
	cfg.Context = made.Ctx()
	stock, err := clientv3.New(cfg)
	require.NoError(t, err)

	stock.Watcher = namespace.NewWatcher(stock.Watcher, "/a")
	for _, cli := range []*clientv3.Client{nil, {}, c.Client(), stock} {
		require.Nil(t, watchstream.WatcherOf(cli))
	}
	require.NoError(t, stock.Close())

	assigned, err := c.NewClient()
	require.NoError(t, err)
	w, err := watchstream.New(assigned)
	require.NoError(t, err)
	require.Nil(t, watchstream.WatcherOf(assigned), "it has not been assigned yet")
	assigned.Watcher = w

	for _, cli := range []*clientv3.Client{made, assigned, inprocess.NewClient(c.Member(0).Server())} {
		want, ok := cli.Watcher.(*watchstream.Watcher)
		require.True(t, ok)
		for range 3 {
			require.Same(t, want, watchstream.WatcherOf(cli))
			cli.Watcher = namespace.NewWatcher(cli.Watcher, "/a")
		}
	}

	want := watchstream.WatcherOf(made)
	made.Watcher = opaque{made.Watcher}
	require.Same(t, want, watchstream.WatcherOf(made))
	require.NoError(t, made.Close())

	ring := new(clientv3.Client)
	ring.Watcher = ring
	require.Nil(t, watchstream.WatcherOf(ring))
}

func TestTheWatcherOfAClosedClientIsCollected(t *testing.T) {
	t.Parallel()
	cfg := clientv3.Config{Endpoints: embedtest.Start(t).Client().Endpoints(), Logger: zap.NewNop(), Context: t.Context()}
	cli, err := watchstream.NewClient(cfg)
	require.NoError(t, err)
	cli.Watch(context.Background(), "/k")
	w := weak.Make(watchstream.WatcherOf(cli))
	require.NotNil(t, w.Value())
	require.NoError(t, cli.Close())
	require.Eventually(t, func() bool { runtime.GC(); return w.Value() == nil }, patience, 50*time.Millisecond)
}

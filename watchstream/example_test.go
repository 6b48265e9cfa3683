package watchstream_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream"
)

func Example() {
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: []string{"localhost:2379"}})
	if err != nil {
		log.Panic(err)
	}
	defer cli.Close() //nolint:errcheck // an example

	// From here on, it is an ordinary etcd client.
	for resp := range cli.Watch(context.Background(), "/services/", clientv3.WithPrefix()) {
		if err := resp.Err(); err != nil {
			log.Panic(err)
		}
		for _, ev := range resp.Events {
			fmt.Printf("%s %q\n", ev.Type, ev.Kv.Key)
		}
	}
}

func ExampleWatcherOf() {
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: []string{"localhost:2379"}})
	if err != nil {
		log.Panic(err)
	}
	defer cli.Close() //nolint:errcheck // an example
	cli.Watcher = namespace.NewWatcher(cli.Watcher, "/tenant")

	fmt.Println("watches:", watchstream.WatcherOf(cli).Stats().Watches)
}

func ExampleSlog() {
	withoutTime := func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}
	logger := watchstream.Slog(slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{ReplaceAttr: withoutTime})))

	// Pass it as clientv3.Config.Logger, or to WithLogger.
	logger.Named("etcd").Warn("watch paused", zap.String("key", "/jobs/"))
	// Output: level=WARN msg="watch paused" logger=etcd key=/jobs/
}

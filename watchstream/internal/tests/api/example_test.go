package api

import (
	"context"
	"fmt"
	"log"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

func Example() {
	cluster, err := embedtest.New() // in place of a real cluster and clientv3.New
	if err != nil {
		log.Panic(err)
	}
	defer cluster.Close() //nolint:errcheck // an example
	cli := cluster.Client()

	w, err := watchstream.New(cli)
	if err != nil {
		log.Panic(err)
	}
	cli.Watcher = w // from here on, nothing is different

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	services := cli.Watch(ctx, "/services/", clientv3.WithPrefix())
	if _, err := cli.Put(ctx, "/services/api", "10.0.0.1:443"); err != nil {
		log.Panic(err)
	}
	for _, ev := range (<-services).Events {
		fmt.Printf("%s %s %s\n", ev.Type, ev.Kv.Key, ev.Kv.Value)
	}
	fmt.Println("watches:", w.Stats().Watches)
	// Output:
	// PUT /services/api 10.0.0.1:443
	// watches: 1
}

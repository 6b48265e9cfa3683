package merge_test

import (
	"context"
	"fmt"
	"log"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/merge"
)

func Example() {
	cluster, err := embedtest.New()
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = cluster.Close() }()
	ctx, cli := context.Background(), cluster.Client()

	m, err := merge.New(ctx,
		merge.Watch("pods", cli, "/pods/", clientv3.WithPrefix()),
		merge.Watch("nodes", cli, "/nodes/", clientv3.WithPrefix()),
	)
	if err != nil {
		panic(err)
	}
	defer m.Stop()

	<-m.Opened()
	for _, key := range []string{"/pods/web", "/nodes/n1"} {
		if _, err := cli.Put(ctx, key, "ready"); err != nil {
			panic(err)
		}
	}
	for range 2 {
		item := <-m.Items()
		if item.Err != nil {
			panic(item.Err)
		}
		fmt.Printf("%s: %s\n", item.Source, item.Response.Events[0].Kv.Key)
	}
	// Unordered output:
	// pods: /pods/web
	// nodes: /nodes/n1
}

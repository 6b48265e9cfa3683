package merge_test

import (
	"context"
	"fmt"
	"log"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/merge"
)

func Example() {
	// A source with one event. In a real program, use merge.Watch.
	source := func(name, key string) merge.Source {
		return merge.Source{Name: name, Open: func(context.Context) clientv3.WatchChan {
			watch := make(chan clientv3.WatchResponse, 1)
			watch <- clientv3.WatchResponse{Events: []*clientv3.Event{{Kv: &mvccpb.KeyValue{Key: []byte(key)}}}}
			return watch
		}}
	}
	m, err := merge.New(context.Background(), source("pods", "/pods/web"), source("nodes", "/nodes/n1"))
	if err != nil {
		log.Panic(err)
	}
	defer m.Stop()

	for range 2 {
		item := <-m.Items()
		if item.Err != nil {
			log.Panic(item.Err)
		}
		fmt.Printf("%s: %s\n", item.Source, item.Response.Events[0].Kv.Key)
	}
	// Unordered output:
	// pods: /pods/web
	// nodes: /nodes/n1
}

func ExampleWatch() {
	cli, err := clientv3.NewFromURL("localhost:2379")
	if err != nil {
		log.Panic(err)
	}
	defer cli.Close() //nolint:errcheck // an example

	m, err := merge.New(context.Background(),
		merge.Watch("pods", cli, "/pods/", clientv3.WithPrefix()),
		merge.Watch("nodes", cli, "/nodes/", clientv3.WithPrefix()),
	)
	if err != nil {
		log.Panic(err)
	}
	defer m.Stop()
	for item := range m.Items() {
		fmt.Println(item.Source, len(item.Response.Events), item.Err)
	}
}

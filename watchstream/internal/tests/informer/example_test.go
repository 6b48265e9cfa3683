package informer

import (
	"context"
	"fmt"
	"log"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

func Example() {
	cluster, err := embedtest.New()
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = cluster.Close() }()
	ctx, cli := context.Background(), cluster.Client()

	inf, err := informer.New(ctx, cli, "/pods/")
	if err != nil {
		panic(err)
	}
	defer inf.Stop()

	// A read sees every write that finished before it.
	if _, err := cli.Put(ctx, "/pods/web", "running"); err != nil {
		panic(err)
	}
	kv, found, err := inf.Get(ctx, "/pods/web")
	fmt.Println(kv.Value, found, err)

	// A subscriber gets the current state, and then each change.
	for change, err := range inf.Changes(ctx) {
		if err != nil {
			panic(err)
		}
		fmt.Println(change.Type, change.KV.Key, change.KV.Value)
		if change.Type == informer.Deleted {
			break
		}
		if _, err := cli.Delete(ctx, change.KV.Key); err != nil {
			panic(err)
		}
	}
	// Output:
	// running true <nil>
	// added /pods/web running
	// deleted /pods/web running
}

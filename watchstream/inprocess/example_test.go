package inprocess_test

import (
	"context"
	"fmt"
	"log"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inprocess"
)

func Example() {
	cluster, err := embedtest.New() // in place of embed.StartEtcd
	if err != nil {
		log.Panic(err)
	}
	defer cluster.Close() //nolint:errcheck // an example

	cli := inprocess.NewClient(cluster.Member(0).Server())
	defer cli.Close() //nolint:errcheck // an in-process client always reports its own cancellation

	ctx := context.Background()
	changes := cli.Watch(ctx, "/config")
	if _, err := cli.Put(ctx, "/config", "v2"); err != nil {
		log.Panic(err)
	}
	fmt.Printf("%s\n", (<-changes).Events[0].Kv.Value)
	fmt.Println("streams:", watchstream.WatcherOf(cli).Stats().Streams)
	// Output:
	// v2
	// streams: 1
}

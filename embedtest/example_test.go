package embedtest_test

import (
	"context"
	"fmt"
	"time"

	"github.com/watchstream/etcdwatch/embedtest"
)

// A watch outlives its connection. A test would call [embedtest.Start] instead
// of New and Close.
func Example() {
	cluster, err := embedtest.New()
	if err != nil {
		panic(err)
	}
	defer cluster.Close() //nolint:errcheck // Start checks it in a test
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	link, err := cluster.Member(0).NewLink()
	if err != nil {
		panic(err)
	}
	cli, err := cluster.NewClient(embedtest.Via(link.Endpoint()))
	if err != nil {
		panic(err)
	}
	watch := cli.Watch(ctx, "greeting")

	link.Drop()
	if _, err := cluster.Client().Put(ctx, "greeting", "hello"); err != nil {
		panic(err)
	}
	fmt.Printf("%s\n", (<-watch).Events[0].Kv.Value)
	// Output: hello
}

package informer_test

import (
	"context"
	"fmt"

	"github.com/watchstream/etcdwatch/watchstream/informer"
	"github.com/watchstream/etcdwatch/watchstream/informer/internal/still"
)

func Example() {
	ctx := context.Background()
	cli := still.Client(map[string]string{"/pods/web": "running"}) // in place of a real client

	inf, err := informer.New(ctx, cli, "/pods/")
	if err != nil {
		panic(err)
	}
	defer inf.Stop()

	// A read sees every write that finished before it.
	kv, found, err := inf.Get(ctx, "/pods/web")
	fmt.Println(kv.Value, found, err)

	// A subscriber gets the current state, and then each change.
	for change, err := range inf.Changes(ctx) {
		if err != nil {
			panic(err)
		}
		fmt.Println(change.Type, change.KV.Key, change.KV.Value)
		if change.KV.Value == "running" {
			break
		}
	}
	// Output:
	// running true <nil>
	// added /pods/web running
}

func ExampleNewTyped() {
	ctx := context.Background()
	cli := still.Client(map[string]string{ // in place of a real client
		"/pods/db":   `{"node": "a"}`,
		"/pods/mail": `{"node": "b"}`,
		"/pods/typo": `{"node": a}`,
		"/pods/web":  `{"node": "a"}`,
	})

	type pod struct{ Node string }
	pods, err := informer.NewTyped(ctx, cli, "/pods/", informer.JSON[pod], informer.Indexes[pod]{
		"node": func(p pod) []string { return []string{p.Node} },
	})
	if err != nil {
		panic(err)
	}
	defer pods.Stop()

	snapshot, err := pods.Snapshot(ctx)
	if err != nil {
		panic(err)
	}
	onA, err := snapshot.ByIndex("node", "a")
	if err != nil {
		panic(err)
	}
	for _, item := range onA {
		fmt.Println(item.KV.Key, "is on", item.Object.Node)
	}
	for _, err := range snapshot.Invalid() {
		fmt.Println(err)
	}
	// Output:
	// /pods/db is on a
	// /pods/web is on a
	// informer: the value of "/pods/typo" at revision 1 does not decode (*json.SyntaxError)
}

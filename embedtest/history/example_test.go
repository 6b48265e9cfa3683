package history_test

import (
	"context"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/embedtest/history"
)

// A consumer drops one response, and the history says which.
func Example() {
	cluster, err := embedtest.New()
	if err != nil {
		panic(err)
	}
	defer cluster.Close() //nolint:errcheck // embedtest.Start checks it in a test
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	cli := cluster.Client()
	h, err := history.New(ctx, cli, "jobs/")
	if err != nil {
		panic(err)
	}
	w := h.Watch(ctx, cli, "jobs/", clientv3.WithPrefix())
	for _, key := range []string{"jobs/a", "jobs/b", "jobs/c"} {
		if _, err := h.KV(cli).Put(ctx, key, "queued"); err != nil {
			panic(err)
		}
		if resp := <-w.Chan(); key != "jobs/b" {
			w.Record(resp)
		}
	}
	fmt.Println(h.Wait(ctx))
	// Output:
	// history: violations: 1 lost
	// lost: watch 1 of ["jobs/", "jobs0"): the put of "jobs/b" at revision 3 was skipped
}

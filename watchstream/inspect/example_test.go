package inspect_test

import (
	"log"
	"net/http"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inspect"
)

func ExampleHandler() {
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: []string{"localhost:2379"}})
	if err != nil {
		log.Panic(err)
	}
	defer cli.Close() //nolint:errcheck // an example

	http.Handle("/debug/watches", inspect.Handler(watchstream.WatcherOf(cli)))
	log.Print(http.ListenAndServe("localhost:6060", nil))
}

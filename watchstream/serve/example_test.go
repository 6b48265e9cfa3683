package serve_test

import (
	"fmt"
	"log"
	"net"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// A gateway registers the Watch service beside its own.
func Example() {
	if err := gateway(); err != nil {
		log.Fatal(err)
	}
}

func gateway() error {
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: []string{"127.0.0.1:2379"}})
	if err != nil {
		return err
	}
	defer cli.Close() //nolint:errcheck // it reports only that its context has ended
	watches, err := serve.NewServer(watchstream.WatcherOf(cli))
	if err != nil {
		return err
	}
	defer watches.Close()

	server := grpc.NewServer()
	pb.RegisterWatchServer(server, watches)
	l, err := net.Listen("tcp", "127.0.0.1:23790")
	if err != nil {
		return err
	}
	return server.Serve(l)
}

func ExampleNewServer_badInput() {
	_, err := serve.NewServer(watchstream.NewFromWatchClient(nil))
	fmt.Println(err)
	_, err = serve.NewServer(watchstream.NewFromWatchClient(nil), serve.WithMaxWatches(0))
	fmt.Println(err)
	// Output:
	// watchstream: the WatchClient is nil: pass etcdserverpb.NewWatchClient(conn)
	// serve: WithMaxWatches(0): pass a positive number
}

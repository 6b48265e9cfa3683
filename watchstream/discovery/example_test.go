package discovery_test

import (
	"context"
	"log"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/naming/endpoints"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/discovery"
)

func Example() {
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: []string{"localhost:2379"}})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = cli.Close() }()

	// A backend announces itself once it listens.
	backend := endpoints.Endpoint{Addr: "localhost:7001"}
	registration, err := discovery.Register(context.Background(), cli, "greeter/a", backend, 10*time.Second)
	if err != nil {
		panic(err)
	}
	defer func() { _ = registration.Close() }()

	// A client dials the service by name.
	builder, err := discovery.NewBuilder(cli)
	if err != nil {
		panic(err)
	}
	conn, err := grpc.NewClient("etcd:///greeter",
		grpc.WithResolvers(builder), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		panic(err)
	}
	defer func() { _ = conn.Close() }()
}

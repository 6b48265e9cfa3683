// Controller is an example of a controller on a typed informer and a keyed
// dispatcher. It grants ports to those who claim them, one claim to a port:
//
//	go run ./cmd/examples/controller -endpoints localhost:2379 &
//	etcdctl put /claims/web '{"port": 80}'
//	etcdctl get --prefix /grants/
//
// It serves /readyz and /metrics, and on SIGINT or SIGTERM finishes the work
// that it has accepted. All that a controller needs around its own logic is in
// run.go. The logic is in claim.go.
package main

import (
	"context"
	"flag"
	"log"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream"
)

func main() {
	endpoints := flag.String("endpoints", "localhost:2379", "etcd's endpoints, separated by commas")
	listen := flag.String("listen", "localhost:8080", "where to serve /readyz and /metrics")
	flag.Parse()
	if err := connectAndRun(strings.Split(*endpoints, ","), *listen); err != nil {
		log.Fatal(err)
	}
}

func connectAndRun(endpoints []string, listen string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: endpoints, Logger: watchstream.Slog(nil)})
	if err != nil {
		return err
	}
	defer func() { _ = cli.Close() }()
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return err
	}
	return run(ctx, cli, listener)
}

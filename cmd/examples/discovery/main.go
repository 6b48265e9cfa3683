// Discovery is a gRPC service whose clients find its backends in etcd.
//
//	discovery serve   runs a backend, and keeps its record in etcd until it is interrupted
//	discovery call    calls the service ten times a second, and prints each change of who answers
//
// Start some backends and a caller. Then stop a backend, or etcd.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/naming/endpoints"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/discovery"
)

const (
	service     = "greeter"
	callTimeout = time.Second
)

// Tests replace these with a network in memory, so as to run in virtual time.
var (
	netListen   = net.Listen
	dialOptions []grpc.DialOption
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:], os.Stdout)
	stop()
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) error {
	const usage = "usage: discovery serve|call [-endpoints host:port,...] [-listen host:port] [-ttl duration]"
	if len(args) == 0 || args[0] != "serve" && args[0] != "call" {
		return errors.New(usage)
	}
	flags := flag.NewFlagSet(args[0], flag.ContinueOnError)
	members := flags.String("endpoints", "127.0.0.1:2379", "etcd's addresses, separated by commas")
	listen := flags.String("listen", "127.0.0.1:0", "the address that a backend serves and announces")
	ttl := flags.Duration("ttl", 10*time.Second, "how long a record outlives a backend that crashes")
	if err := flags.Parse(args[1:]); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return errors.New(usage)
	}

	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: strings.Split(*members, ","), DialOptions: dialOptions})
	if err != nil {
		return err
	}
	defer func() { _ = cli.Close() }()
	if args[0] == "serve" {
		return serve(ctx, cli, *listen, *ttl, out)
	}
	return call(ctx, cli, out)
}

func serve(ctx context.Context, cli *clientv3.Client, listen string, ttl time.Duration, out io.Writer) error {
	listener, err := netListen("tcp", listen)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer()) // in place of a service of your own
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	defer drain(server) // after the record is gone, so that no new client is sent here

	addr := listener.Addr().String()
	starting, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	registration, err := discovery.Register(starting, cli, service+"/"+addr, endpoints.Endpoint{Addr: addr}, ttl)
	if err != nil {
		return err
	}
	_, _ = fmt.Fprintln(out, "serving on", addr)
	select {
	case <-ctx.Done():
	case err = <-failed:
	}
	return errors.Join(err, registration.Close())
}

// drain lets calls finish, and then ends those that are left, as a stream may never finish by itself.
func drain(server *grpc.Server) {
	defer time.AfterFunc(callTimeout, server.Stop).Stop()
	server.GracefulStop()
}

func call(ctx context.Context, cli *clientv3.Client, out io.Writer) error {
	builder, err := discovery.NewBuilder(cli)
	if err != nil {
		return err
	}
	opts := []grpc.DialOption{grpc.WithResolvers(builder), grpc.WithTransportCredentials(insecure.NewCredentials())}
	conn, err := grpc.NewClient("etcd:///"+service, append(opts, dialOptions...)...)
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()

	for last, ticks := "", time.Tick(100*time.Millisecond); ; <-ticks {
		outcome := callOnce(ctx, conn)
		if ctx.Err() != nil {
			return nil
		}
		if outcome != last {
			_, _ = fmt.Fprintln(out, outcome)
			last = outcome
		}
	}
}

func callOnce(ctx context.Context, conn *grpc.ClientConn) string {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var backend peer.Peer
	if _, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{}, grpc.Peer(&backend)); err != nil {
		return "failed: " + err.Error()
	}
	return "answered by " + backend.Addr.String()
}

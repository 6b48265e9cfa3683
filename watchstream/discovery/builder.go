package discovery

import (
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/status"
)

// NewBuilder returns a gRPC resolver for the scheme "etcd", to be passed to
// grpc.WithResolvers. The target "etcd:///service" resolves to the addresses in
// the records whose keys begin with "service/".
//
// The resolver follows the records through outages, compactions and restores.
// While etcd is away, gRPC keeps the addresses that it has. If it has none, calls
// wait while etcd is silent. If etcd refuses, as by denying permission, they fail
// with the reason and the resolver retries.
// Calls to a service that has not had a backend yet wait for one.
//
// A malformed record is skipped, and its key is logged to cli's logger.
//
// cli may be etcd's own client or watchstream's, with or without a namespace.
// Close gRPC's connections before cli.
func NewBuilder(cli *clientv3.Client) (resolver.Builder, error) {
	if cli == nil || cli.KV == nil || cli.Watcher == nil {
		return nil, errors.New("discovery: NewBuilder needs a client with a KV and a Watcher: make one with clientv3.New")
	}
	return builder{cli}, nil
}

type builder struct{ cli *clientv3.Client }

func (builder) Scheme() string { return "etcd" }

// Build does not wait for etcd, because gRPC would hold a call past its deadline meanwhile.
func (b builder) Build(target resolver.Target, conn resolver.ClientConn, _ resolver.BuildOptions) (resolver.Resolver, error) {
	service := target.Endpoint()
	if service == "" {
		return nil, status.Errorf(codes.InvalidArgument, "discovery: the target %q names no service: write it as etcd:///service", target.URL.String())
	}
	return follow(b.cli, service+"/", conn), nil
}

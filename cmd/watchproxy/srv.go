package main

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"go.etcd.io/etcd/client/pkg/v3/srv"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

// discover returns the endpoints that the SRV records of --discovery-srv name.
func (f *flags) discover() ([]string, error) {
	found, err := srv.GetClient("etcd-client", f.srvDomain, f.srvName)
	if err != nil {
		err = fmt.Errorf("--discovery-srv: %w", err)
		if lookup, ok := errors.AsType[*net.DNSError](err); ok && !lookup.IsNotFound {
			return nil, terminal.Exit(terminal.NoConnection, err)
		}
		return nil, err
	}
	// A client can use only one scheme, so TLS wins.
	endpoints := slices.DeleteFunc(slices.Clone(found.Endpoints), func(endpoint string) bool { return strings.HasPrefix(endpoint, "http://") })
	if len(endpoints) == 0 {
		if !f.insecureDiscovery {
			return nil, fmt.Errorf("--discovery-srv: %s has no _etcd-client-ssl records: pass --insecure-discovery to use members without TLS", f.srvDomain)
		}
		endpoints = found.Endpoints
	}
	if endpoints, err = terminal.ParseEndpoints(strings.Join(endpoints, ",")); err != nil {
		return nil, fmt.Errorf("--discovery-srv: %w", err)
	}
	return endpoints, nil
}

package main

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

func isSocket(addr string) bool {
	_, network, _ := terminal.SplitAddress(addr)
	return network == "unix"
}

// parseEndpoints takes a list of Unix sockets, or one that [terminal.ParseEndpoints] takes.
func parseEndpoints(list string) ([]string, error) {
	endpoints := strings.Fields(strings.ReplaceAll(list, ",", " "))
	if slices.ContainsFunc(endpoints, func(endpoint string) bool { return strings.HasPrefix(endpoint, "/") }) {
		return nil, errors.New("write a socket as unix:///path")
	}
	if !slices.ContainsFunc(endpoints, isSocket) {
		return terminal.ParseEndpoints(list)
	}
	first, _, _ := terminal.SplitAddress(endpoints[0])
	for i, endpoint := range endpoints {
		switch scheme, _, path := terminal.SplitAddress(endpoint); {
		case scheme != first:
			return nil, errors.New("the list mixes schemes, and a client can use only one")
		case path == "":
			return nil, fmt.Errorf("endpoint %d has no path", i+1)
		}
	}
	return endpoints, nil
}

// isOwnEndpoint catches the plain ways to point the proxy at itself.
func (f *flags) isOwnEndpoint(own net.Addr) bool {
	ownHost, ownPort, _ := net.SplitHostPort(own.String())
	return slices.ContainsFunc(f.endpoints, func(endpoint string) bool {
		_, network, address := terminal.SplitAddress(endpoint)
		if network == "unix" || own.Network() == "unix" {
			return network == own.Network() && address == own.String()
		}
		host, port, _ := net.SplitHostPort(strings.Replace(address, "localhost:", "127.0.0.1:", 1))
		return port == ownPort && (host == ownHost || net.ParseIP(ownHost).IsUnspecified() && net.ParseIP(host).IsLoopback())
	})
}

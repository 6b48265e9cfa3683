package main

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

// splitAddress takes apart what etcd takes for an endpoint. The scheme of a bare address is "".
func splitAddress(addr string) (scheme, network, address string) {
	scheme, address = terminal.SplitScheme(addr)
	if scheme == "" && strings.HasPrefix(addr, "unix:/") { // gRPC's spelling
		scheme, address = "unix", strings.TrimPrefix(addr, "unix:")
	}
	if scheme == "unix" || scheme == "unixs" {
		return scheme, "unix", address
	}
	return scheme, "tcp", strings.TrimSuffix(address, "/")
}

func isSocket(addr string) bool {
	_, network, _ := splitAddress(addr)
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
	first, _, _ := splitAddress(endpoints[0])
	for i, endpoint := range endpoints {
		switch scheme, _, path := splitAddress(endpoint); {
		case scheme != first:
			return nil, errors.New("the list mixes schemes, and a client can use only one")
		case path == "":
			return nil, fmt.Errorf("endpoint %d has no path", i+1)
		}
	}
	return endpoints, nil
}

// listen takes an address that is bare or, as grpc-proxy's --metrics-addr is, a URL.
func listen(flag, addr string, encrypted bool) (net.Listener, error) {
	scheme, network, address := splitAddress(strings.TrimSpace(addr))
	want := []string{"http", "unix"}
	if encrypted {
		// To etcd's client, unix:// has TLS if it is given certificates.
		want = []string{"https", "unixs", "unix"}
	}
	if scheme != "" && !slices.Contains(want, scheme) {
		return nil, fmt.Errorf("%s is served as %s or %s, not as %s", flag, want[0], want[1], scheme)
	}
	_, port, _ := net.SplitHostPort(address)
	if network == "tcp" && port == "" || address == "" {
		return nil, fmt.Errorf("%s: %q is not host:port or unix:///path", flag, addr)
	}
	if network == "unix" && isAbandoned(address) {
		_ = os.Remove(address) // if it stays, listening fails and says so
	}
	l, err := net.Listen(network, address)
	if network == "unix" && errors.Is(err, syscall.EINVAL) {
		return nil, fmt.Errorf("%s: %w: a socket's path may have only about 100 bytes", flag, err)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return l, nil
}

// isAbandoned reports whether path is a socket that was left behind by a process that was killed.
func isAbandoned(path string) bool {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != fs.ModeSocket {
		return false
	}
	conn, err := net.Dial("unix", path)
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

// isOwnEndpoint catches the plain ways to point the proxy at itself.
func (f *flags) isOwnEndpoint(own net.Addr) bool {
	ownHost, ownPort, _ := net.SplitHostPort(own.String())
	return slices.ContainsFunc(f.endpoints, func(endpoint string) bool {
		_, network, address := splitAddress(endpoint)
		if network == "unix" || own.Network() == "unix" {
			return network == own.Network() && address == own.String()
		}
		host, port, _ := net.SplitHostPort(strings.Replace(address, "localhost:", "127.0.0.1:", 1))
		return port == ownPort && (host == ownHost || net.ParseIP(ownHost).IsUnspecified() && net.ParseIP(host).IsLoopback())
	})
}

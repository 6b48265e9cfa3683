package terminal

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
)

// Listen takes an address that is bare or, as grpc-proxy's --metrics-addr is, a URL.
func Listen(flag, addr string, encrypted bool) (net.Listener, error) {
	scheme, network, address := SplitAddress(strings.TrimSpace(addr))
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

// SplitAddress takes apart what etcd takes for an endpoint. The scheme of a bare address is "".
func SplitAddress(addr string) (scheme, network, address string) {
	scheme, address = SplitScheme(addr)
	if scheme == "" && strings.HasPrefix(addr, "unix:/") { // gRPC's spelling
		scheme, address = "unix", strings.TrimPrefix(addr, "unix:")
	}
	if scheme == "unix" || scheme == "unixs" {
		return scheme, "unix", address
	}
	return scheme, "tcp", strings.TrimSuffix(address, "/")
}

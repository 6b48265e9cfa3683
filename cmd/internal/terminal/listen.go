package terminal

import (
	"fmt"
	"net"
	"strings"
)

// Listen takes an address that is bare or, as grpc-proxy's --metrics-addr is, a URL.
func Listen(flag, addr string, encrypted bool) (net.Listener, error) {
	scheme, address := SplitScheme(strings.TrimSuffix(addr, "/"))
	if want := map[bool]string{false: "http", true: "https"}[encrypted]; scheme != "" && scheme != want {
		return nil, fmt.Errorf("%s is served as %s, not as %s", flag, want, scheme)
	}
	if _, port, err := net.SplitHostPort(address); err != nil || port == "" {
		return nil, fmt.Errorf("%s: %q is not host:port", flag, addr)
	}
	l, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return l, nil
}

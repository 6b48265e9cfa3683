package terminal

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
)

// These errors of [ParseEndpoints] are ones that a command may add advice to.
var (
	ErrCredentials = errors.New("an endpoint cannot hold credentials")
	ErrNoEndpoints = errors.New("the list is empty")
)

var hostName = regexp.MustCompile(`^\w[\w.-]*$`)

// ParseEndpoints splits a list at commas and spaces. Each endpoint is host:port,
// bare or after http:// or https://.
func ParseEndpoints(list string) ([]string, error) {
	if strings.Contains(list, "@") {
		return nil, ErrCredentials
	}
	endpoints := strings.Fields(strings.ReplaceAll(list, ",", " "))
	if len(endpoints) == 0 {
		return nil, ErrNoEndpoints
	}
	var listScheme string
	for i, endpoint := range endpoints {
		endpoints[i] = strings.TrimSuffix(endpoint, "/")
		scheme, address := SplitScheme(endpoints[i])
		if scheme != "" && scheme != "http" && scheme != "https" || !isHostPort(address) {
			// It is not quoted: it may be a password that strayed into the list.
			return nil, fmt.Errorf("endpoint %d is not host:port, http://host:port or https://host:port", i+1)
		}
		if scheme == "" {
			continue
		}
		if listScheme != "" && listScheme != scheme {
			return nil, errors.New("the list mixes http:// and https://, and a client can use only one")
		}
		listScheme = scheme
	}
	// etcd's client takes the first endpoint's scheme for all.
	if listScheme != "" {
		for i, endpoint := range endpoints {
			_, address := SplitScheme(endpoint)
			endpoints[i] = listScheme + "://" + address
		}
	}
	return endpoints, nil
}

// SplitScheme returns "" for the scheme of a bare address.
func SplitScheme(endpoint string) (scheme, address string) {
	if scheme, address, ok := strings.Cut(endpoint, "://"); ok {
		return scheme, address
	}
	return "", endpoint
}

func isHostPort(address string) bool {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return false
	}
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 {
		return false
	}
	_, err = netip.ParseAddr(host)
	return err == nil || hostName.MatchString(host)
}

// Package target connects to a cluster that is somebody else's, and keeps a
// session within a prefix of it.
package target

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// Config says how to reach a cluster. It holds a password: it travels only on a
// child's standard input, and is never printed.
type Config struct {
	Endpoints         []string
	CACert, Cert, Key string
	User, Password    string
	DialTimeout       time.Duration
	CommandTimeout    time.Duration
}

var hostName = regexp.MustCompile(`^\w[\w.-]*$`)

// ParseEndpoints splits a list at commas and spaces. Each endpoint is host:port,
// bare or after http:// or https://.
func ParseEndpoints(list string) ([]string, error) {
	if strings.Contains(list, "@") {
		return nil, errors.New("an endpoint cannot hold credentials: use --user and --password")
	}
	endpoints := strings.Fields(strings.ReplaceAll(list, ",", " "))
	if len(endpoints) == 0 {
		return nil, errors.New("the list is empty: leave the flag out to use an embedded server")
	}
	var listScheme string
	for i, endpoint := range endpoints {
		endpoints[i] = strings.TrimSuffix(endpoint, "/")
		scheme, address := splitScheme(endpoints[i])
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
			_, address := splitScheme(endpoint)
			endpoints[i] = listScheme + "://" + address
		}
	}
	return endpoints, nil
}

func splitScheme(endpoint string) (scheme, address string) {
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

// TLS reads the certificates. It returns nil if the connection is to be plain.
func (c Config) TLS() (*tls.Config, error) {
	cfg := &tls.Config{MinVersion: tls.VersionTLS12}
	if c.CACert != "" {
		pem, err := os.ReadFile(c.CACert)
		if err != nil {
			return nil, fmt.Errorf("--cacert: %w", err)
		}
		cfg.RootCAs = x509.NewCertPool()
		if !cfg.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--cacert: %s holds no PEM certificate", c.CACert)
		}
	}
	if (c.Cert == "") != (c.Key == "") {
		return nil, errors.New("--cert and --key go together, and only one was given")
	}
	if c.Cert != "" {
		pair, err := tls.LoadX509KeyPair(c.Cert, c.Key)
		if err != nil {
			return nil, fmt.Errorf("--cert and --key: %w", err)
		}
		cfg.Certificates = []tls.Certificate{pair}
	}
	scheme, _ := splitScheme(c.Endpoints[0])
	if scheme == "http" || scheme == "" && c.CACert == "" && c.Cert == "" {
		return nil, nil
	}
	return cfg, nil
}

// NewClient returns a stock client that has logged in, if there is a user.
func (c Config) NewClient(opts ...grpc.DialOption) (*clientv3.Client, error) {
	return c.newClient(context.Background(), opts...)
}

// newClient returns a client that works until life ends.
func (c Config) newClient(life context.Context, opts ...grpc.DialOption) (*clientv3.Client, error) {
	tlsConfig, err := c.TLS()
	if err != nil {
		return nil, err
	}
	return clientv3.New(clientv3.Config{
		Context:     life,
		Endpoints:   c.Endpoints,
		TLS:         tlsConfig,
		Username:    c.User,
		Password:    c.Password,
		DialTimeout: c.DialTimeout,
		DialOptions: opts,
		Logger:      zap.NewNop(),
	})
}

// Package target connects to a cluster that is somebody else's, and keeps a
// session within a prefix of it.
package target

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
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

// ParseEndpoints is [terminal.ParseEndpoints], with advice that is for stress.
func ParseEndpoints(list string) ([]string, error) {
	endpoints, err := terminal.ParseEndpoints(list)
	if errors.Is(err, terminal.ErrCredentials) {
		return nil, fmt.Errorf("%w: use --user and --password", err)
	}
	if errors.Is(err, terminal.ErrNoEndpoints) {
		return nil, fmt.Errorf("%w: leave the flag out to use an embedded server", err)
	}
	return endpoints, err
}

// TLS reads the certificates. It returns nil if the connection is to be plain.
func (c Config) TLS() (*tls.Config, error) {
	return terminal.ClientTLS(c.Endpoints[0], c.CACert, c.Cert, c.Key)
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

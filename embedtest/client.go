package embedtest

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3client"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
)

// dialTimeout bounds a new client's login.
const dialTimeout = 10 * time.Second

// A ClientOption edits the configuration of a new client.
type ClientOption func(*clientv3.Config)

// Via makes a client use only the given endpoints: those of members, links or
// proxies.
func Via(endpoints ...string) ClientOption {
	return func(cfg *clientv3.Config) { cfg.Endpoints = endpoints }
}

// AsUser makes a client log in as the given user, or not at all if name is empty.
func AsUser(name, password string) ClientOption {
	return func(cfg *clientv3.Config) { cfg.Username, cfg.Password = name, password }
}

// reconnectQuickly replaces gRPC's backoff, which starts at a second and grows
// to two minutes.
func reconnectQuickly(cfg *clientv3.Config) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 10 * time.Millisecond, Multiplier: 1.5, MaxDelay: 100 * time.Millisecond},
		MinConnectTimeout: dialTimeout,
	}))
}

// Client returns the cluster's shared TCP client, for a test's writes and
// reads. It reconnects quickly after a restart. It spreads requests over all
// voting members, so with one partitioned or lagging, write [Via] another.
//
// It panics on the other side of a synctest bubble's edge from the cluster.
func (c *Cluster) Client() *clientv3.Client {
	if err := checkSide(c.virtual); err != nil {
		panic(failed("use the cluster", err))
	}
	return c.client
}

// logInAgain gives the shared client a token of the newly founded cluster. A
// simple token names a log index, and a server makes a request wait until its
// log gets there, which a shorter log may never do. Opening any stream logs in.
func (c *Cluster) logInAgain(ctx context.Context) error {
	if c.client == nil || !c.opts.auth {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	_, err := pb.NewWatchClient(c.client.ActiveConnection()).Watch(ctx, grpc.WaitForReady(true))
	return err
}

// NewClient returns a stock TCP client, by default of all voting members, with
// the certificate and root's password where the cluster needs them. It closes
// with the cluster, and so does any Watcher installed in it.
func (c *Cluster) NewClient(opts ...ClientOption) (*clientv3.Client, error) {
	cli, err := c.newClient(opts...)
	return cli, failed("make a client", err)
}

// ClientConfig returns the configuration that [Cluster.NewClient] starts from, for
// code that makes its own client. In virtual time its DialOptions must be kept.
func (c *Cluster) ClientConfig() clientv3.Config {
	cfg := c.anonymousConfig()
	if c.opts.auth {
		cfg.Username, cfg.Password = RootUser, RootPassword
	}
	return cfg
}

func (c *Cluster) newClient(opts ...ClientOption) (*clientv3.Client, error) {
	if err := c.usable(); err != nil {
		return nil, err
	}
	cfg := c.ClientConfig()
	for _, opt := range opts {
		if opt == nil {
			return nil, errors.New("nil ClientOption")
		}
		opt(&cfg)
	}
	cli, err := clientv3.New(cfg)
	if err != nil {
		return nil, err
	}
	conn := cli.ActiveConnection()
	closed := func() bool { return conn.GetState() == connectivity.Shutdown }
	if err := c.resources.add(resource{"a TCP client", clientCloser(cli), closed}); err != nil {
		return nil, err
	}
	return cli, nil
}

func (c *Cluster) anonymousConfig() clientv3.Config {
	cfg := clientv3.Config{Endpoints: c.Endpoints(), DialTimeout: dialTimeout, Logger: c.opts.logger.Named("client")}
	if c.certs != nil {
		cfg.TLS = c.certs.client.Clone()
	}
	if c.virtual {
		cfg.DialOptions = []grpc.DialOption{grpc.WithContextDialer(Dial)}
	}
	return cfg
}

// InProcessClient returns a new stock client that calls member 0 directly, as
// v3client.New does. It closes when that member stops, and is born closed if
// the member is down. etcd does not guard a stopped server against direct
// calls, so make none after that.
//
// Such a client cannot log in. With authentication on, give its calls a context
// from Member(0).Server().AuthStore().WithRoot.
func (c *Cluster) InProcessClient() *clientv3.Client {
	in := c.Member(0).latest.Load()
	cli := v3client.New(in.etcd.Server)
	closed := func() bool { return cli.Ctx().Err() != nil }
	_ = in.clients.add(resource{"an in-process client", clientCloser(cli), closed})
	return cli
}

// clientCloser also closes the Watcher that cli has now, which Client.Close
// misses once a caller has installed another.
func clientCloser(cli *clientv3.Client) func() {
	stock := cli.Watcher
	return func() {
		// Their errors say only that they were closed before, or that watches were open.
		_ = stock.Close()
		_ = cli.Close()
	}
}

package embedtest

import (
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
)

// maxMembers bounds voters, and learners, at a size that etcd is run at.
const maxMembers = 9

// An Option configures a cluster.
type Option func(*options) error

type options struct {
	members   int
	tls       bool
	auth      bool
	jwt       bool
	tokenTTL  time.Duration // zero for etcd's default
	configure []func(*embed.Config)
	logger    *zap.Logger
}

func newOptions(opts []Option) (options, error) {
	o := options{members: 1, logger: zap.NewNop()}
	for _, opt := range opts {
		if opt == nil {
			return o, errors.New("nil Option")
		}
		if err := opt(&o); err != nil {
			return o, err
		}
	}
	return o, nil
}

// WithMembers sets the number of voting members, from 1 to 9. The default is 1.
func WithMembers(n int) Option {
	return func(o *options) error {
		if n < 1 || n > maxMembers {
			return fmt.Errorf("WithMembers(%d): a cluster has 1 to %d members", n, maxMembers)
		}
		o.members = n
		return nil
	}
}

// WithTLS serves clients over TLS and requires a certificate of them. The
// cluster's own clients have one; others find it in [Cluster.TLSFiles].
func WithTLS() Option {
	return func(o *options) error {
		o.tls = true
		return nil
	}
}

// WithAuth turns authentication on. The cluster's TCP clients log in as
// [RootUser] unless they are made with [AsUser].
func WithAuth() Option {
	return func(o *options) error {
		o.auth = true
		return nil
	}
}

// WithSimpleTokens is [WithAuth] with simple tokens that expire when unused for
// ttl, a whole number of seconds. etcd looks for such tokens once a second.
func WithSimpleTokens(ttl time.Duration) Option {
	return func(o *options) error {
		if ttl < time.Second || ttl%time.Second != 0 {
			return fmt.Errorf("WithSimpleTokens(%v): etcd needs a positive whole number of seconds", ttl)
		}
		o.auth, o.jwt, o.tokenTTL = true, false, ttl
		return nil
	}
}

// WithJWT is [WithAuth] with JSON web tokens that expire ttl after they are
// issued. etcd rounds the moment down to a second, so ttl is at least that.
func WithJWT(ttl time.Duration) Option {
	return func(o *options) error {
		if ttl < time.Second {
			return fmt.Errorf("WithJWT(%v): a token must last at least a second", ttl)
		}
		o.auth, o.jwt, o.tokenTTL = true, true, ttl
		return nil
	}
}

// WithConfig edits a member's configuration each time that the member starts.
// The name, the data folder, and the client and peer URLs are the cluster's own
// and must be left alone.
func WithConfig(edit func(*embed.Config)) Option {
	return func(o *options) error {
		if edit == nil {
			return errors.New("WithConfig: nil function")
		}
		o.configure = append(o.configure, edit)
		return nil
	}
}

// WithLogger sends the logs of members, proxies and clients to logger. By
// default they are silent.
func WithLogger(logger *zap.Logger) Option {
	return func(o *options) error {
		if logger == nil {
			return errors.New("WithLogger: nil logger; leave the option out for silence")
		}
		o.logger = logger
		return nil
	}
}

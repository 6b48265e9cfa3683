package informer

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream/internal/mirror"
)

const (
	defaultBacklog   = 16 << 20
	defaultHeartbeat = 20 * time.Second
)

// An Option configures an Informer.
type Option func(*config) error

type config mirror.Config

// WithLogger sets where failures, recoveries and new lists are logged, in place of the
// client's logger. Values are never logged.
func WithLogger(log *zap.Logger) Option {
	return func(c *config) error {
		if log == nil {
			return errors.New("WithLogger needs a logger: pass zap.NewNop() for silence")
		}
		c.Log = log
		return nil
	}
}

// WithSingleKey makes the informer follow only the key that it is given, and
// not the longer ones that begin with it. The user needs permission for no other.
func WithSingleKey() Option {
	return func(c *config) error {
		c.SingleKey = true
		return nil
	}
}

// WithPageSize limits the keys in one page of a list. By default pages grow to
// about 8 MiB, because etcd counts all the remaining keys for every page.
func WithPageSize(keys int) Option {
	return func(c *config) error {
		if keys <= 0 {
			return fmt.Errorf("WithPageSize(%d): the size must be positive", keys)
		}
		c.MaxPage = int64(keys)
		return nil
	}
}

// WithBacklog sets roughly how many bytes of updates may wait for one
// subscriber before they are replaced by a difference. The default is 16 MiB.
func WithBacklog(bytes int) Option {
	return func(c *config) error {
		if bytes <= 0 {
			return fmt.Errorf("WithBacklog(%d): the size must be positive", bytes)
		}
		c.Backlog = bytes
		return nil
	}
}

// A ReadOption configures one read.
type ReadOption func(*readConfig) error

type readConfig struct{ stale bool }

// Stale reads the local copy as it is, without asking etcd. The result is a
// true state of etcd, but may lack recent writes.
func Stale() ReadOption {
	return func(c *readConfig) error {
		c.stale = true
		return nil
	}
}

// A SubscribeOption configures one subscriber.
type SubscribeOption func(*subscriber) error

type subscriber struct{ resyncPeriod time.Duration }

// WithResync repeats every key to the subscriber as a [Resynced] change, one
// period after the start or the previous resync. It does not contact etcd.
func WithResync(period time.Duration) SubscribeOption {
	return func(s *subscriber) error {
		if period <= 0 {
			return fmt.Errorf("WithResync(%v): the period must be positive", period)
		}
		s.resyncPeriod = period
		return nil
	}
}

// applyOptions calls each option on target.
func applyOptions[T any, O ~func(*T) error](target *T, opts []O) error {
	for i, opt := range opts {
		if opt == nil {
			return fmt.Errorf("informer: option %d is nil", i)
		}
		if err := opt(target); err != nil {
			return fmt.Errorf("informer: %w", err)
		}
	}
	return nil
}

package discovery

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// attemptTimeout ends a request on a dead link, which etcd's client never does by itself. It is
// longer than etcd's default limit of 7 s, so that nothing is repeated while etcd works on it.
const attemptTimeout = 10 * time.Second

func newRetry() backoff.Backoff {
	return backoff.Backoff{First: 100 * time.Millisecond, Limit: 5 * time.Second}
}

// attempt calls step once, for a limited time.
func attempt(ctx context.Context, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	return step(ctx)
}

// persist calls step until it succeeds, etcd refuses it for good, or ctx ends.
func persist(ctx context.Context, step func(context.Context) error) error {
	for retry := newRetry(); ; retry.Sleep(ctx) {
		err := attempt(ctx, step)
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return fmt.Errorf("waiting for etcd: %w", ctx.Err())
		case !transient(err):
			return err
		}
	}
}

// transient reports whether another attempt may succeed. etcd's client has already tried a
// new login, so a refusal of the user is final.
func transient(err error) bool {
	return errors.Is(err, rpctypes.ErrLeaseNotFound) || wire.Retryable(err, false, false) && !wire.Denied(err)
}

package check

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// The retries outlast an election at etcd's default timeouts.
const (
	retries    = 8
	retryPause = 250 * time.Millisecond
)

// A healthy cluster gives these refusals now and then.
var (
	// staleToken follows a change of users or roles, or a login at another member a moment ago.
	staleToken = []error{rpctypes.ErrGRPCAuthOldRevision, rpctypes.ErrGRPCInvalidAuthToken}
	notNow     = []error{
		rpctypes.ErrGRPCNoLeader, rpctypes.ErrGRPCLeaderChanged, rpctypes.ErrGRPCRequestTooManyRequests,
		errors.New("raft proposal dropped"), // while the leader hands over
	}
)

// retry repeats a call, at the same endpoint, after a refusal that may pass.
func retry[T any](ctx context.Context, call func() (T, error)) (T, error) {
	for attempt := 0; ; attempt++ {
		value, err := call()
		if attempt == retries || !is(err, notNow...) && !is(err, staleToken...) {
			return value, err
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
			return value, err
		}
	}
}

// retrySigned is retry for a call that carries e's token, which it replaces when that is refused.
func retrySigned[T any](ctx context.Context, e *endpoint, call func() (T, error)) (T, error) {
	return retry(ctx, func() (T, error) {
		value, err := call()
		if is(err, staleToken...) {
			_ = e.logIn(ctx) // if it fails, so does the next attempt
		}
		return value, err
	})
}

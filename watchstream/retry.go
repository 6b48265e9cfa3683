package watchstream

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
)

const (
	minBackoff = 20 * time.Millisecond
	maxBackoff = time.Second
)

// backoff spaces out the sessions of a stream that keeps failing.
type backoff struct {
	failures int // in a row
}

// failed records the end of a session. One that lasted was no failure in a row.
func (b *backoff) failed(lasted time.Duration) {
	if lasted >= maxBackoff {
		b.failures = 0
	}
	b.failures++
}

// delay returns the wait before the next session. The first retry has none.
func (b *backoff) delay() time.Duration {
	if b.failures < 2 {
		return 0
	}
	d := min(maxBackoff, minBackoff<<min(b.failures-2, 16))
	return d/2 + rand.N(d/2)
}

// clientError returns etcd's own error value for err, if it has one.
func clientError(err error) error { return rpctypes.Error(err) }

// retryable reports whether err, which ended a session, is of a kind that passes.
// Before a stream has opened, errors also come from logging in.
func retryable(err error, opened, requiresLeader bool) bool {
	err = clientError(err)
	code := route.Code(err)
	switch {
	case errors.Is(err, rpctypes.ErrNoLeader):
		return !opened && !requiresLeader
	case code == codes.Unavailable || code == codes.Internal:
		return true
	case is(err, rpctypes.ErrGRPCNotSupportedForLearner) || is(err, rpctypes.ErrGRPCWatchCanceled):
		return true
	case opened:
		return false
	default:
		return code == codes.DeadlineExceeded || errors.Is(err, context.DeadlineExceeded) ||
			is(err, rpctypes.ErrGRPCRequestTooManyRequests) || engine.StaleToken(err) ||
			strings.HasPrefix(rpctypes.ErrorDesc(err), "raft") // "raft proposal dropped", as a leader hands over
	}
}

// is compares by text, since the codes of etcd's errors differ between releases.
func is(err, etcdErr error) bool { return rpctypes.ErrorDesc(err) == rpctypes.ErrorDesc(etcdErr) }

// oversized returns the size of the message that gRPC, at either end, found too large.
func oversized(err error) (size int, ok bool) {
	st := status.Convert(err)
	_, sizes, found := strings.Cut(st.Message(), "larger than max (")
	if !found || st.Code() != codes.ResourceExhausted {
		return 0, false
	}
	_, err = fmt.Sscan(sizes, &size)
	return size, err == nil
}

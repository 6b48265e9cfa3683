package informer

import (
	"context"
	"math/rand/v2"
	"time"
)

// backoff yields waits that double up to a limit. They are jittered, since one
// compaction sends every informer of a cluster off to list at the same moment.
type backoff struct {
	first, limit time.Duration
	last         time.Duration
}

func newRetryBackoff() backoff {
	return backoff{first: 50 * time.Millisecond, limit: 5 * time.Second}
}

func (b *backoff) next() time.Duration {
	b.last = min(max(2*b.last, b.first), max(b.limit, b.first))
	return b.last/2 + rand.N(b.last/2+1)
}

func (b *backoff) reset() { b.last = 0 }

// sleep waits for the next interval, or until ctx ends.
func (b *backoff) sleep(ctx context.Context) {
	select {
	case <-time.After(b.next()):
	case <-ctx.Done():
	}
}

// A bell wakes one goroutine. Ringing never blocks and is never lost.
type bell chan struct{}

func newBell() bell { return make(bell, 1) }

func (b bell) ring() {
	select {
	case b <- struct{}{}:
	default:
	}
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

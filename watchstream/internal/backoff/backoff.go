// Package backoff spaces out the attempts at something that keeps failing.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

// Backoff yields waits that double from First up to Limit. Each is jittered down to as
// little as half, since one fault sends every client of a cluster off at the same moment.
type Backoff struct {
	First, Limit time.Duration
	// Rand, if set, is the source of the jitter, for a run that must be repeatable.
	Rand *rand.Rand

	last time.Duration
}

// Next returns the next wait.
func (b *Backoff) Next() time.Duration {
	b.last = min(max(2*b.last, b.First), max(b.Limit, b.First))
	draw := rand.Int64N
	if b.Rand != nil {
		draw = b.Rand.Int64N
	}
	return b.last/2 + time.Duration(draw(int64(b.last/2)+1))
}

// Reset makes the next wait the first again.
func (b *Backoff) Reset() { b.last = 0 }

// Sleep waits for the next wait to pass, or until ctx ends.
func (b *Backoff) Sleep(ctx context.Context) { Sleep(ctx, b.Next()) }

// Sleep waits for d, or until ctx ends.
func Sleep(ctx context.Context, d time.Duration) {
	if d <= 0 {
		return
	}
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}

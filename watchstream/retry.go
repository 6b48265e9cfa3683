package watchstream

import (
	"math/rand/v2"
	"time"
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

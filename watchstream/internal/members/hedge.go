package members

import (
	"context"
	"time"
)

// hedge calls try up to attempts times, starting the next when one fails or has taken
// gap, and returns the first success or the last error. Whatever passes through the
// client's balancer needs this: the call that meets a dead endpoint just hangs, and
// the next goes elsewhere. Late successes go to discard, before hedge returns.
func hedge[T any](ctx context.Context, attempts int, gap time.Duration,
	try func(ctx context.Context, attempt int) (T, error), discard func(T),
) (T, error) {
	type result struct {
		value T
		err   error
	}
	ctx, cancel := context.WithCancel(ctx)
	results := make(chan result)
	started, running := 0, 0
	defer func() {
		cancel()
		for ; running > 0; running-- {
			if late := <-results; late.err == nil {
				discard(late.value)
			}
		}
	}()
	for {
		var next <-chan time.Time
		if started < attempts && (started == 0 || ctx.Err() == nil) {
			go func(attempt int) {
				value, err := try(ctx, attempt)
				results <- result{value, err}
			}(started)
			started, running = started+1, running+1
			next = time.After(gap)
		}
		select {
		case <-next:
		case res := <-results:
			running--
			if res.err == nil || (running == 0 && (started == attempts || ctx.Err() != nil)) {
				return res.value, res.err
			}
		}
	}
}

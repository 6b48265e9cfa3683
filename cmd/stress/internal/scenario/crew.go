package scenario

import (
	"context"
	"errors"
	"sync/atomic"
	"time"
)

// timerSlack is how late a timer may fire on an idle machine.
const timerSlack = 2 * time.Millisecond

// A crew is a set of loops that are stopped together.
type crew struct {
	rig     *rig
	ctx     context.Context
	stop    context.CancelFunc
	running atomic.Int64
}

func newCrew(r *rig) *crew {
	c := &crew{rig: r}
	c.ctx, c.stop = context.WithCancel(r.ctx)
	return c
}

// repeat calls step again and again, resting in between, until the crew is stopped.
// A step that has begun is finished, and an error from it ends the run.
//
// A step is told when it began. If it is late, because the whole process stalled
// while it rested, it is told when it was due: the stall then shows in what it times.
func (c *crew) repeat(rest time.Duration, step func(began time.Duration) error) {
	c.running.Add(1)
	go func() {
		defer c.running.Add(-1)
		clock := c.rig.record
		for due := clock.now(); ; {
			if err := step(min(clock.now(), due+timerSlack)); err != nil && !errors.Is(err, errExcused) {
				c.rig.abort(err)
			}
			due = clock.now() + rest
			if sleep(c.ctx, rest) != nil {
				return
			}
		}
	}()
}

// dismiss stops the crew and waits for it.
func (c *crew) dismiss(complaint string) error {
	c.stop()
	return c.rig.await("finishing", counter(&c.running), func(int) string { return complaint })
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return context.Cause(ctx)
}

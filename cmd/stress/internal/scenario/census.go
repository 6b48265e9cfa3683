package scenario

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/target"
	"github.com/watchstream/etcdwatch/embedtest"
)

const (
	embeddedCensusInterval = 5 * time.Millisecond
	targetCensusInterval   = 200 * time.Millisecond
	// maxBaselineReadings bounds the wait for a real cluster's count to stop falling.
	maxBaselineReadings = 25
)

// A census follows the number of watchers on the server.
type census struct {
	count    func(context.Context) (int, error) // nil if the server does not tell
	interval time.Duration
	baseline int // other clients' watches, when the run began
	latest   atomic.Int64
}

func (c *census) countEmbedded(cluster *embedtest.Cluster) {
	c.count = func(context.Context) (int, error) { return cluster.Watchers(), nil }
	c.interval = embeddedCensusInterval
}

func (c *census) countTarget(ctx context.Context, config target.Config) error {
	gauge, err := target.NewGauge(config)
	if err != nil {
		return err
	}
	// The server may still be dropping the watches of the run before.
	for i := range maxBaselineReadings {
		before := c.baseline
		if c.baseline, err = gauge.Watchers(ctx); err != nil {
			return err
		}
		if i > 0 && c.baseline >= before {
			break
		}
		if err := sleep(ctx, targetCensusInterval); err != nil {
			return err
		}
	}
	c.count, c.interval = gauge.Watchers, targetCensusInterval
	return nil
}

func (r *rig) takeCensus() {
	c := &r.census
	if c.count == nil {
		return
	}
	var peak, trough int
	r.instruments.repeat(c.interval, func(time.Duration) error {
		// A reading that fails leaves a gap in the chart, and the last count standing.
		if n, err := c.count(r.ctx); err == nil {
			c.latest.Store(int64(n))
			r.record.watchers(n)
			// A client that is still getting its cancels through is slow, not hung.
			if n > peak {
				peak, trough = n, n
			} else if n < trough {
				trough = n
				r.signs.Add(1)
			}
		}
		return nil
	})
}

// awaitCount waits until the server holds at most allowed of the run's watches, and
// reports whether that was seen.
func (r *rig) awaitCount(allowed int) (seen bool, err error) {
	c := &r.census
	if c.count == nil {
		return false, nil
	}
	if r.Parameters.Standby && r.Client == result.Watchstream {
		allowed *= 2 // each watch is on two members
	}
	limit := c.baseline + allowed
	if r.Target != nil {
		limit += min(c.baseline, r.Parameters.Watches) / 10 // other clients come and go
	}
	err = r.await("cleaning the server", func() int { return int(c.latest.Load()) - limit }, func(left int) string {
		return fmt.Sprintf("The server kept %s that nobody wanted.", result.Count(left, "watcher", "watchers"))
	})
	if err != nil && r.Target != nil {
		return false, r.forgive(err)
	}
	return err == nil, err
}

// timeCleaning is awaitCount, and records the time since from as the run's Clean.
func (r *rig) timeCleaning(from time.Duration, allowed int) error {
	seen, err := r.awaitCount(allowed)
	if seen && r.run.Clean == nil {
		r.run.Clean = new(result.InMillis(r.record.now() - from))
	}
	return err
}

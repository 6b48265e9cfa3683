package scenario

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// churnWriteInterval is the rest between writes to the scenario's keys.
	churnWriteInterval = 2 * time.Millisecond
	churners           = 16
)

func churn(r *rig) error {
	if err := r.begin(); err != nil {
		return err
	}
	replaced, err := r.startChurn()
	if err != nil {
		return err
	}
	err = r.hold("churning", r.Parameters.Duration.Duration())
	r.note("Replaced %s.", watches(int(replaced.Load())))
	return err
}

// startChurn opens the watches. From then on it writes their keys at random, and
// replaces the oldest at the scenario's rate.
func (r *rig) startChurn() (replaced *atomic.Int64, err error) {
	type slot struct {
		key    string
		cancel context.CancelFunc
	}
	r.kept = r.Parameters.Watches
	oldest := make(chan slot, r.kept)
	fill := func(key string) {
		ctx, cancel := context.WithCancel(r.life)
		r.follow(ctx, key, nil)
		oldest <- slot{key, cancel}
	}
	if err := r.open(r.kept, func(i int) { fill(r.loadKey(i)) }); err != nil {
		return nil, err
	}
	r.record.measure()

	r.writers.repeat(churnWriteInterval, func(began time.Duration) error {
		return r.putStamp(r.loadKey(rand.IntN(r.Parameters.Keys)), began)
	})
	replaced = new(atomic.Int64)
	pace := rate.NewLimiter(rate.Limit(r.Parameters.Rate), churners)
	for range min(r.kept, churners) {
		r.probes.repeat(0, func(time.Duration) error {
			if pace.Wait(r.probes.ctx) == nil {
				s := <-oldest
				s.cancel()
				fill(s.key)
				replaced.Add(1)
			}
			return nil
		})
	}
	r.instruments.repeat(time.Second, func(time.Duration) error {
		r.history.Forget(0) // lets go of the replaced watches, and of no write
		return nil
	})
	return replaced, nil
}

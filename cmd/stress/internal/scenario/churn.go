package scenario

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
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
	r.kept = r.Parameters.Watches
	oldest := make(chan *tenure, r.kept)
	fill := func(key string) {
		ctx, cancel := context.WithCancel(r.life)
		t := &tenure{key: key, cancel: cancel}
		r.followOn(ctx, r.watcher, key, t.see)
		t.opened = r.record.now()
		oldest <- t
	}
	if err := r.open(r.kept, func(i int) { fill(r.loadKey(i)) }); err != nil {
		return nil, err
	}
	r.record.measure()

	written := map[string]*atomic.Pointer[lastWrite]{}
	for i := range r.Parameters.Keys {
		written[r.loadKey(i)] = new(atomic.Pointer[lastWrite])
	}
	r.writers.repeat(churnWriteInterval, func(due time.Duration) error {
		key, began := r.loadKey(rand.IntN(r.Parameters.Keys)), r.record.now()
		rev, err := r.put(key, stamp(due))
		if err == nil {
			written[key].Store(&lastWrite{rev, began})
		}
		return err
	})
	replaced = new(atomic.Int64)
	pace := rate.NewLimiter(rate.Limit(r.Parameters.Rate), churners)
	// Under a silent fault, replaced watches would otherwise pile up without limit.
	retiring := semaphore.NewWeighted(int64(r.kept))
	for range min(r.kept, churners) {
		r.probes.repeat(0, func(time.Duration) error {
			if pace.Wait(r.probes.ctx) == nil && retiring.Acquire(r.probes.ctx, 1) == nil {
				t := <-oldest
				t.retire(written[t.key].Load(), func() { retiring.Release(1) })
				fill(t.key)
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

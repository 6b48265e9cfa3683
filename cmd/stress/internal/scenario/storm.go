package scenario

import (
	"context"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	// calm is how long the probes run undisturbed before a kill, and aftermath how
	// long after the server is clean.
	calm      = 500 * time.Millisecond
	aftermath = time.Second
)

// storm gives every watch a context of its own, as a server's requests have.
func storm(r *rig) error {
	if err := r.begin(); err != nil {
		return err
	}
	n := r.Parameters.Watches
	channels, cancels := make([]clientv3.WatchChan, n), make([]context.CancelFunc, n)
	err := r.open(n, func(i int) {
		var ctx context.Context
		ctx, cancels[i] = context.WithCancel(r.life)
		channels[i] = r.watcher.Watch(ctx, r.loadKey(i))
	})
	if err != nil {
		return err
	}
	if err := r.hold("holding", calm); err != nil {
		return err
	}
	// Nobody writes these keys, so a watch with anything to say has failed.
	for _, ch := range channels {
		select {
		case resp := <-ch:
			return ended(resp.Err())
		default:
		}
	}

	err = r.strike("cancel", func() error {
		for _, cancel := range cancels {
			cancel()
		}
		return nil
	})
	if err != nil {
		return err
	}
	var unclosed atomic.Int64
	unclosed.Store(int64(n))
	go func() {
		for _, ch := range channels {
			for open := true; open; {
				_, open = <-ch
			}
			unclosed.Add(-1)
		}
	}()
	return r.await("closing channels", counter(&unclosed), func(n int) string {
		return "The channels of " + watches(n) + " stayed open after the cancel."
	})
}

// begin connects in the usual way and starts the probes.
func (r *rig) begin() error {
	if err := r.connect(nil); err != nil {
		return err
	}
	return r.startProbes()
}

// strike ends all the scenario's watches with blow, and measures what follows.
func (r *rig) strike(label string, blow func() error) error {
	r.record.mark(label)
	struck := r.record.measure()
	if err := blow(); err != nil {
		return err
	}
	if err := r.timeCleaning(struck, r.wanted()+1); err != nil {
		return err
	}
	return r.hold("watching the aftermath", aftermath)
}

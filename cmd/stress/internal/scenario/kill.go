package scenario

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/child"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// A holding is what the victim is to watch.
type holding struct {
	Gateway string
	Keys    []string
}

// kill probes through the gateway too, as another of its clients.
func kill(r *rig) error {
	if err := r.connect(nil); err != nil {
		return err
	}
	address, stop, err := serveGateway(r.subject)
	if err != nil {
		return err
	}
	r.onDismantle(stop)
	bystander, err := dialGateway(address)
	if err != nil {
		return err
	}
	r.onDismantle(func() { _ = bystander.Close() })
	r.watcher = bystander
	if err := r.startProbes(); err != nil {
		return err
	}

	h := holding{Gateway: address}
	for i := range r.Parameters.Watches {
		h.Keys = append(h.Keys, r.loadKey(i))
	}
	victim, err := child.Start[int](r.life, victimRole, h)
	if err != nil {
		return err
	}
	defer func() { _ = victim.Wait() }() // it says that the victim was killed
	if err := r.awaitVictim(victim); err != nil {
		return err
	}
	if err := r.hold("holding", calm); err != nil {
		return err
	}
	return r.strike("SIGKILL", victim.Kill)
}

// awaitVictim follows the victim's count of watches still to open, down to zero.
func (r *rig) awaitVictim(victim *child.Process[int]) error {
	// Its first message leaves the start of a process out of the time to open.
	n, err := victim.Receive()
	if err != nil {
		return fmt.Errorf("the process to be killed did not start: %w", err)
	}
	began := r.record.now()
	var left atomic.Int64
	left.Store(int64(n))
	go func() {
		for left.Load() > 0 {
			n, err := victim.Receive()
			if err != nil {
				r.abort(fmt.Errorf("the process to be killed ended by itself: %w", err))
				return
			}
			if left.Swap(int64(n)) > int64(n) {
				r.signs.Add(1)
			}
		}
	}()
	if err := r.await("opening watches", counter(&left), neverOpened); err != nil {
		return err
	}
	r.run.Open = new(result.InMillis(r.record.now() - began))
	return nil
}

// holdWatches is the victim. It opens its watches and waits to be killed.
func holdWatches(ctx context.Context, h holding, send func(left int)) error {
	gateway, err := dialGateway(h.Gateway)
	if err != nil {
		return err
	}
	var left atomic.Int64
	left.Store(int64(len(h.Keys)))
	send(len(h.Keys))
	failed := make(chan error, 1)
	go func() {
		var group errgroup.Group
		group.SetLimit(openers)
		for _, key := range h.Keys {
			group.Go(func() error {
				_, err := gateway.open(ctx, key)
				if err == nil {
					left.Add(-1)
				}
				return err
			})
		}
		if err := group.Wait(); err != nil {
			failed <- err
		}
	}()
	for ticks := time.Tick(awaitInterval); ; {
		select {
		case <-ticks:
			n := left.Load()
			if send(int(n)); n == 0 {
				ticks = nil
			}
		case err := <-failed:
			return err
		case <-ctx.Done():
			return nil
		}
	}
}

package mirror

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
)

var errStalled = errors.New("the watch does not deliver a change that etcd has")

const (
	// progressPatience is how long a watch that has answered requests for progress
	// may stand still before etcd is asked to check the whole prefix.
	progressPatience = 250 * time.Millisecond
	// stallTimeout is how long a watch may withhold an event that a read waits for.
	stallTimeout = 5 * time.Second
)

// chase brings the copy up to each revision that a barrier has found. If that
// revision changed a key of the prefix, its event does so. If not, chase asks for
// a progress notification, which is cheap but which not every server gives. Failing
// that, it has etcd check that the prefix is unchanged, which always works.
func (m *Mirror) chase(ctx context.Context) {
	c := chaser{Mirror: m}
	for {
		select {
		case <-m.barriers.raised:
		case <-ctx.Done():
			return
		}
		for ctx.Err() == nil {
			v := m.store.view.Load()
			e := v.snapshot.epoch
			wanted := e.wanted.Load()
			if e.ended() || v.snapshot.revision >= wanted.revision {
				break
			}
			if !c.awaitWatch(e, wanted) {
				c.check(e, wanted)
			}
		}
	}
}

type chaser struct {
	*Mirror
	// stalledAt identifies the view at which the watch was last replaced for
	// stalling, without keeping its snapshot alive.
	stalledAt chan struct{}
}

// awaitWatch gives the watch its chance to reach the target by events or
// progress. It reports false if the watch stands still short of it.
func (c *chaser) awaitWatch(e *epoch, t *target) bool {
	progress := e.watch.Load().progress
	roundTrip := min(t.roundTrip, progressPatience)
	// A lagging member answers with too low a revision, and etcd's own Watcher
	// gets no answer during a catch-up, so the request is repeated.
	repeat := backoff.Backoff{First: 4*roundTrip + time.Millisecond, Limit: progressPatience}
	ask := func() <-chan time.Time {
		if e.isEtcd {
			progress.request()
		}
		return time.After(repeat.Next())
	}
	again := ask()
	for {
		v := c.store.view.Load()
		if v.snapshot.epoch != e || v.snapshot.revision >= t.revision {
			return true
		}
		// An event that is on its way is about one round trip off.
		patience := roundTrip
		if progress.expected() {
			patience += progressPatience
		}
		for still := time.After(patience); !closed(v.replaced); {
			select {
			case <-v.replaced:
			case <-again:
				again = ask()
			case <-still:
				return false
			case <-e.ctx.Done():
				return true
			}
		}
	}
}

// check asks etcd whether the prefix still equals the copy. If not, an event is
// on its way, and check waits for it. It returns as soon as the copy changes.
func (c *chaser) check(e *epoch, t *target) {
	v := c.store.view.Load()
	s := v.snapshot
	if s.epoch != e || s.revision >= t.revision {
		return
	}
	ctx, cancel := context.WithCancel(s.epoch.ctx)
	defer cancel()
	c.running.Go(func() {
		select {
		case <-v.replaced:
			cancel()
		case <-ctx.Done():
		}
	})

	holds, header, err := c.remote.holds(ctx, s)
	switch {
	case ctx.Err() != nil:
	case err != nil:
		// A list is the other way to reach the target, and it has backoff.
		s.epoch.end(err)
	case s.at(t.revision).contradiction(header) != nil:
		_, _ = c.remote.present(ctx, s.at(t.revision)) // unless that ends the epoch, the check is made again
	case holds:
		c.store.advance(s.at(header.GetRevision()))
	default:
		select {
		case <-ctx.Done():
		case <-time.After(stallTimeout):
			c.stalled(v)
		}
	}
}

// stalled first replaces the watch, which loses nothing and may find a better
// member. If the new watch stalls at the same place, it has the owner list again.
func (c *chaser) stalled(v *view) {
	e := v.snapshot.epoch
	c.monitor.log.Warn("a read is waiting for a stalled watch", zap.Int64("revision", v.snapshot.revision))
	if c.stalledAt == v.replaced {
		e.end(errStalled)
		return
	}
	c.stalledAt = v.replaced
	e.watch.Load().end(errStalled)
}

// Package mirror keeps a copy of an etcd prefix. Package informer is its public form, and states its
// guarantees. Package discovery configures it for gRPC's resolvers.
//
// A [Mirror] has these goroutines:
//
//   - The owner lists, watches, and publishes each snapshot to the store, where readers and
//     subscribers find it.
//   - The barriers read etcd's revision for consistent reads.
//   - The chaser brings the copy up to that revision when no event does.
//   - The heartbeat reads etcd when nothing else has, so that a failure shows.
package mirror

import (
	"context"
	"errors"
	"fmt"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
)

// ErrStopped is the error of every call on a Mirror that has stopped. If
// something other than Stop stopped it, the error wraps that cause too.
var ErrStopped = errors.New("informer: stopped")

// A Mirror is a local copy of one prefix. Its methods are safe for concurrent use.
type Mirror struct {
	config   Config
	monitor  *monitor
	remote   *remote
	store    *store
	barriers *barriers

	ctx     context.Context // ends when the mirror stops
	cancel  context.CancelCauseFunc
	running sync.WaitGroup
}

// Start returns at once. The mirror runs until Stop is called, ctx ends, cli is closed or
// etcd denies the user the first list.
func Start(ctx context.Context, cli *clientv3.Client, prefix string, config Config) *Mirror {
	log := config.Log.Named("informer").With(zap.String("prefix", prefix))
	m := &Mirror{config: config, monitor: &monitor{log: log}, store: newStore(config.Backlog)}
	m.remote = newRemote(cli, prefix, &m.config, m.monitor)
	m.barriers = newBarriers(m.remote, m.store)
	// With WithRequireLeader, a member that has no leader fails a read at once,
	// so that the retry goes to another. It also ends the watch, which would
	// otherwise stay open and silent.
	m.ctx, m.cancel = context.WithCancelCause(clientv3.WithRequireLeader(ctx))

	m.running.Go(func() { m.cancel(newOwner(m).run(m.ctx)) })
	m.running.Go(func() { m.barriers.run(m.ctx) })
	m.running.Go(func() { m.chase(m.ctx) })
	if config.Heartbeat > 0 {
		m.running.Go(func() { m.beat(m.ctx) })
	}
	// A Client that was put together by hand has no context.
	if open := cli.Ctx(); open != nil {
		m.running.Go(func() { m.stopWithClient(open) })
	}
	return m
}

func (m *Mirror) stopWithClient(open context.Context) {
	select {
	case <-open.Done():
		m.cancel(errors.New("the etcd client was closed"))
	case <-m.ctx.Done():
	}
}

// SingleKey reports whether m copies only the key that equals its prefix.
func (m *Mirror) SingleKey() bool { return m.config.SingleKey }

// Prefix returns the prefix that m copies.
func (m *Mirror) Prefix() string { return m.remote.prefix }

// Stop ends the mirror and waits for its goroutines, but for no reader or
// subscriber. A watch that is still opening gets up to a second to finish. Stop
// is idempotent. Snapshots that were handed out stay valid.
func (m *Mirror) Stop() {
	m.cancel(ErrStopped)
	m.running.Wait()
}

// Synced returns a channel that is closed once the first list is complete. It
// stays open if the mirror stops before that; WaitSynced reports both.
func (m *Mirror) Synced() <-chan struct{} { return m.store.synced }

// WaitSynced waits until the first list is complete.
func (m *Mirror) WaitSynced(ctx context.Context) error {
	if !closed(m.store.synced) {
		return m.wait(ctx, m.store.synced)
	}
	return m.stopped()
}

// wait waits for c, unless ctx ends or the mirror stops.
func (m *Mirror) wait(ctx context.Context, c <-chan struct{}) error {
	select {
	case <-c:
		return m.stopped()
	case <-m.ctx.Done():
		return m.stopped()
	case <-ctx.Done():
		return m.interrupted(ctx)
	}
}

// interrupted returns ctx's error, with the likely reason for the wait.
func (m *Mirror) interrupted(ctx context.Context) error {
	if err := m.monitor.failure(); err != nil {
		return fmt.Errorf("%w (informer: the last request to etcd failed: %s)", ctx.Err(), err.Error())
	}
	return ctx.Err()
}

// stopped returns why the mirror has stopped, or nil.
func (m *Mirror) stopped() error {
	if m.ctx.Err() == nil {
		return nil
	}
	cause := context.Cause(m.ctx)
	if errors.Is(cause, ErrStopped) {
		return cause
	}
	return fmt.Errorf("%w: %w", ErrStopped, cause)
}

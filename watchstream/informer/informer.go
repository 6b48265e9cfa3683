package informer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream/internal/informerhook"
)

// ErrStopped is the error of every call on an Informer that has stopped. If
// something other than Stop stopped it, the error wraps that cause too.
var ErrStopped = errors.New("informer: stopped")

// An Informer is a local copy of one prefix. Its methods are safe for
// concurrent use.
type Informer struct {
	config
	monitor  *monitor
	remote   *remote
	store    *store
	barriers *barriers

	ctx     context.Context // ends when the informer stops
	cancel  context.CancelCauseFunc
	running sync.WaitGroup
}

// New starts an informer on the keys that begin with prefix, or on all keys if
// it is empty. It returns at once; reads wait for the first list.
//
// The informer keeps the KV and the Watcher that cli has at this call, and
// passes ctx's values with its requests. It runs until Stop is called, ctx ends
// or cli is closed. It retries every failure but one: if etcd denies the user
// the first list, it stops.
func New(ctx context.Context, cli *clientv3.Client, prefix string, opts ...Option) (*Informer, error) {
	return start(ctx, cli, prefix, nil, opts)
}

// start is New with a decoder, which is nil for an untyped informer.
func start(ctx context.Context, cli *clientv3.Client, prefix string, d decoder, opts []Option) (*Informer, error) {
	if cli == nil || cli.KV == nil || cli.Watcher == nil {
		return nil, errors.New("informer: the client is nil or has no KV or Watcher: make one with clientv3.New")
	}
	hooks := informerhook.From(ctx)
	cfg := config{
		log:          zap.NewNop(),
		backlog:      defaultBacklog,
		stallTimeout: cmp.Or(hooks.StallTimeout, defaultStallTimeout),
		heartbeat:    cmp.Or(hooks.Heartbeat, defaultHeartbeat),
	}
	// A Client that was put together by hand has neither context nor logger.
	clientCtx := context.Background()
	if cli.Ctx() != nil {
		clientCtx, cfg.log = cli.Ctx(), cli.GetLogger()
	}
	if err := applyOptions(&cfg, opts); err != nil {
		return nil, err
	}
	cfg.log = cfg.log.Named("informer").With(zap.String("prefix", prefix))

	inf := &Informer{config: cfg, monitor: &monitor{log: cfg.log}, store: newStore(cfg.backlog)}
	inf.remote = newRemote(cli, prefix, inf.monitor)
	inf.barriers = newBarriers(inf.remote, inf.store)
	hooks.Backlogs = inf.store.backlogs
	// With WithRequireLeader, a member that has no leader fails a read at once,
	// so that the retry goes to another. It also ends the watch, which would
	// otherwise stay open and silent.
	inf.ctx, inf.cancel = context.WithCancelCause(clientv3.WithRequireLeader(ctx))

	inf.running.Go(func() { inf.cancel(newOwner(inf, d).run(inf.ctx)) })
	inf.running.Go(func() { inf.barriers.run(inf.ctx) })
	inf.running.Go(func() { inf.chase(inf.ctx) })
	inf.running.Go(func() { inf.beat(inf.ctx) })
	inf.running.Go(func() {
		select {
		case <-clientCtx.Done():
			inf.cancel(errors.New("the etcd client was closed"))
		case <-inf.ctx.Done():
		}
	})
	return inf, nil
}

// Stop ends the informer and waits for its goroutines, but for no reader or
// subscriber. A watch that is still opening gets up to a second to finish. Stop
// is idempotent. Snapshots that were handed out stay valid.
func (inf *Informer) Stop() {
	inf.cancel(ErrStopped)
	inf.running.Wait()
}

// Synced returns a channel that is closed once the first list is complete. It
// stays open if the informer stops before that; WaitSynced reports both.
func (inf *Informer) Synced() <-chan struct{} { return inf.store.synced }

// WaitSynced waits until the first list is complete.
func (inf *Informer) WaitSynced(ctx context.Context) error {
	if !closed(inf.store.synced) {
		return inf.wait(ctx, inf.store.synced)
	}
	return inf.stopped()
}

// wait waits for c, unless ctx ends or the informer stops.
func (inf *Informer) wait(ctx context.Context, c <-chan struct{}) error {
	select {
	case <-c:
		return inf.stopped()
	case <-inf.ctx.Done():
		return inf.stopped()
	case <-ctx.Done():
		return inf.interrupted(ctx)
	}
}

// interrupted returns ctx's error, with the likely reason for the wait.
func (inf *Informer) interrupted(ctx context.Context) error {
	if err := inf.monitor.failure(); err != nil {
		return fmt.Errorf("%w (informer: the last request to etcd failed: %s)", ctx.Err(), err.Error())
	}
	return ctx.Err()
}

// stopped returns why the informer has stopped, or nil.
func (inf *Informer) stopped() error {
	if inf.ctx.Err() == nil {
		return nil
	}
	cause := context.Cause(inf.ctx)
	if errors.Is(cause, ErrStopped) {
		return cause
	}
	return fmt.Errorf("%w: %w", ErrStopped, cause)
}

package informer

import (
	"context"
	"errors"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/watchstream/etcdwatch/watchstream/internal/mirror"
)

// ErrStopped is the error of every call on an Informer that has stopped. If
// something other than Stop stopped it, the error wraps that cause too.
var ErrStopped = mirror.ErrStopped

// An Informer is a local copy of one prefix. Its methods are safe for
// concurrent use.
type Informer mirror.Mirror

func (inf *Informer) mirror() *mirror.Mirror { return (*mirror.Mirror)(inf) }

// New starts an informer on the keys that begin with prefix, or on all keys if
// it is empty. For one key alone, pass [WithSingleKey]. It returns at once; reads
// wait for the first list.
//
// The informer keeps the KV and the Watcher that cli has at this call, and
// passes ctx's values with its requests. It runs until Stop is called, ctx ends
// or cli is closed. It retries every failure but one: if etcd denies the user
// the first list, it stops.
func New(ctx context.Context, cli *clientv3.Client, prefix string, opts ...Option) (*Informer, error) {
	return start(ctx, cli, prefix, nil, opts)
}

// start is New with a decoder, which is nil for an untyped informer.
func start(ctx context.Context, cli *clientv3.Client, prefix string, d mirror.Decoder, opts []Option) (*Informer, error) {
	if cli == nil || cli.KV == nil || cli.Watcher == nil {
		return nil, errors.New("informer: the client is nil or has no KV or Watcher: make one with clientv3.New")
	}
	cfg := config{Log: zap.NewNop(), Backlog: defaultBacklog, Heartbeat: defaultHeartbeat, Decoder: d}
	// A Client that was put together by hand has neither context nor logger.
	if cli.Ctx() != nil {
		cfg.Log = cli.GetLogger()
	}
	if err := applyOptions(&cfg, opts); err != nil {
		return nil, err
	}
	if cfg.SingleKey && prefix == "" {
		return nil, errors.New("informer: WithSingleKey needs a key, and etcd has none that is empty")
	}
	return (*Informer)(mirror.Start(ctx, cli, prefix, mirror.Config(cfg))), nil
}

// Stop ends the informer and waits for its goroutines, but for no reader or
// subscriber. A watch that is still opening gets up to a second to finish. Stop
// is idempotent. Snapshots that were handed out stay valid.
func (inf *Informer) Stop() { inf.mirror().Stop() }

// Synced returns a channel that is closed once the first list is complete. It
// stays open if the informer stops before that; WaitSynced reports both.
func (inf *Informer) Synced() <-chan struct{} { return inf.mirror().Synced() }

// WaitSynced waits until the first list is complete.
func (inf *Informer) WaitSynced(ctx context.Context) error { return inf.mirror().WaitSynced(ctx) }

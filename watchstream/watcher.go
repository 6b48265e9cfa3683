package watchstream

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"reflect"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/core"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Watcher is a [clientv3.Watcher]. It is safe for concurrent use. Ten seconds after its last
// watch it holds no goroutine, stream or connection of its own.
type Watcher core.Watcher

func (w *Watcher) core() *core.Watcher { return (*core.Watcher)(w) }

var _ clientv3.Watcher = (*Watcher)(nil)

// New returns a Watcher that uses cli's endpoints, TLS, credentials, dial options, message limits
// and logger. While it has watches it may keep a connection of its own to each endpoint. It leaves
// cli as it is: assign the result to cli.Watcher, and only then wrap it, with
// namespace.NewWatcher for example.
//
// Only watches are kept away from unwell members. Where you make the client yourself,
// prefer [NewClient], which does that for every call.
func New(cli *clientv3.Client, opts ...Option) (*Watcher, error) {
	if err := checkClient(cli); err != nil {
		return nil, err
	}
	s, err := newSettings(opts)
	if err != nil {
		return nil, err
	}
	return watcherFor(cli, s, failover.ForClient(cli, s.failover())), nil
}

func watcherFor(cli *clientv3.Client, s settings, router *failover.Client) *Watcher {
	s.logger = cmp.Or(s.logger, cli.GetLogger())
	stream := clientcompat.StreamOf(cli)
	config := s.forCore(router)
	config.MaxSend, config.Engines.MaxEventSize = stream.MaxSend, stream.MaxReceive
	config.Engines.HasPassword = cli.Username != "" && cli.Password != ""
	return (*Watcher)(core.NewWatcher(config))
}

// NewFromWatchClient returns a Watcher over wc. With only wc it can neither choose an endpoint nor
// read keys. So all it can do for a stalled stream is open another on wc, and it does not recognise a
// rollback. Prefer [New] where there is a client.
//
// If wc is nil or an option is invalid, every watch ends with an error that says so.
func NewFromWatchClient(wc pb.WatchClient, opts ...Option) *Watcher {
	s, err := newSettings(opts)
	s.logger = cmp.Or(s.logger, zap.NewNop())
	if wc == nil {
		err = errNilWatchClient
	}
	config := s.forCore(failover.ForWatchClient(wc, []grpc.CallOption{
		grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(math.MaxInt32), // as etcd's client has them
	}, s.failover()))
	config.Broken = err
	return (*Watcher)(core.NewWatcher(config))
}

func (s settings) forCore(router *failover.Client) core.Settings {
	reporter := report.New(s.logger, s.onStateChange)
	engines := engine.Config{
		Share: s.share, Standby: s.standby, Checkpoints: s.checkpoints, PrefixDenied: reporter.PrefixDenied,
		ProbePeriod: s.stallTimeout * 5 / 2, RefreshPeriod: s.cursorRefresh,
	}
	for _, prefix := range s.sharedPrefixes {
		engines.SharedPrefixes = append(engines.SharedPrefixes, wire.Spec{Key: prefix, End: clientv3.GetPrefixRangeEnd(prefix)})
	}
	return core.Settings{
		Config:  core.Config{Engines: engines, Router: router, Reporter: reporter},
		Budget:  s.backlogBudget,
		MaxSend: math.MaxInt32,
	}
}

var stockWatcher = reflect.TypeOf(clientv3.NewWatchFromWatchClient(nil, nil))

func checkClient(cli *clientv3.Client) error {
	if cli == nil {
		return errNilClient
	}
	if cli.ActiveConnection() == nil {
		return errNoConnection
	}
	// The caller will assign the result to cli.Watcher, and so would drop any wrapper that is there
	// now.
	if _, ours := cli.Watcher.(*Watcher); !ours && cli.Watcher != nil && reflect.TypeOf(cli.Watcher) != stockWatcher {
		return fmt.Errorf("watchstream: the client's Watcher is a %T, which would be bypassed along with any key prefix "+
			"that it adds: call New first, and then wrap the Watcher that it returns", cli.Watcher)
	}
	return nil
}

// Watch watches a key or a range, as [clientv3.Watcher] describes. It returns once the
// server has the watch, the watch has failed or ctx has ended.
func (w *Watcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	return w.core().Watch(ctx, key, opts)
}

// RequestProgress has a progress notice sent to every watch whose context has the same
// outgoing gRPC metadata as ctx. It does not wait for them. Calls that overlap may be
// served by one notice.
func (w *Watcher) RequestProgress(ctx context.Context) error {
	return w.core().RequestProgress(ctx)
}

// Close closes the channel of every watch, discarding backlogs, and waits for the
// Watcher's goroutines. It leaves the client's connection open, and always returns nil.
func (w *Watcher) Close() error {
	w.core().Close()
	return nil
}

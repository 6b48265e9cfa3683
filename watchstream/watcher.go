package watchstream

import (
	"context"
	"fmt"
	"math"
	"reflect"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream/internal/budget"
	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Watcher is a [clientv3.Watcher]. It is safe for concurrent use, and holds no
// goroutine or stream while it has no watch.
type Watcher struct {
	settings
	// broken is why no watch can work, where the constructor had no way to say so.
	broken  error
	router  *route.Router
	maxSend int
	// cloneBytes is set if keys and values are to be a watch's own and may not be.
	cloneBytes bool
	budget     *budget.Budget
	reporter   reporter
	reaper     reaper

	goroutines sync.WaitGroup
	closeOnce  sync.Once

	// mu guards what follows, all engines, and the owner's side of all mailboxes.
	// Nothing blocks under it.
	mu      sync.Mutex
	closed  bool
	engines engine.Config
	groups  map[string]*group // by metadataKey
	scopes  collection.Table[<-chan struct{}, *scope]
	failure failure
	health  healthCounters
}

var _ clientv3.Watcher = (*Watcher)(nil)

// New returns a Watcher that uses cli's connection, TLS, credentials, message limits
// and logger. It dials nothing and leaves cli as it is: assign the result to
// cli.Watcher, and only then wrap it, with namespace.NewWatcher for example.
func New(cli *clientv3.Client, opts ...Option) (*Watcher, error) {
	if err := checkClient(cli); err != nil {
		return nil, err
	}
	s, err := newSettings(cli.GetLogger(), opts)
	if err != nil {
		return nil, err
	}
	callOpts := slices.Concat(clientcompat.CallOptions(cli), clientcompat.CodecOptions())
	w := newWatcher(s, route.ForClient(cli, callOpts))
	w.engines.HasPassword = cli.Username != "" && cli.Password != ""
	for _, opt := range callOpts {
		if limit, ok := opt.(grpc.MaxSendMsgSizeCallOption); ok {
			w.maxSend = limit.MaxSendMsgSize
		}
	}
	return w, nil
}

// NewFromWatchClient returns a Watcher over wc. It knows of no endpoints and cannot
// read, so it mends a stalled stream only by opening another on wc, and does not
// recognise a rollback: prefer [New] where there is a client.
//
// If wc is nil or an option is invalid, every watch ends with an error that says so.
func NewFromWatchClient(wc pb.WatchClient, opts ...Option) *Watcher {
	s, err := newSettings(zap.NewNop(), opts)
	if wc == nil {
		err = errNilWatchClient
	}
	w := newWatcher(s, route.ForWatchClient(wc, []grpc.CallOption{
		grpc.WaitForReady(true), grpc.MaxCallRecvMsgSize(math.MaxInt32), // as etcd's client has them
	}))
	w.broken = err
	w.cloneBytes = !s.share // a server in this process gives all watches the same bytes
	return w
}

func newWatcher(s settings, router *route.Router) *Watcher {
	return &Watcher{
		settings: s,
		router:   router,
		maxSend:  math.MaxInt32,
		budget:   budget.New(s.backlogBudget),
		reporter: newReporter(s.logger, s.onStateChange),
		engines:  engine.Config{Share: s.share},
		groups:   make(map[string]*group),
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
	// A wrapper cannot be looked into, and one that adds a prefix must not be lost.
	if _, ours := cli.Watcher.(*Watcher); !ours && cli.Watcher != nil && reflect.TypeOf(cli.Watcher) != stockWatcher {
		return fmt.Errorf("watchstream: the client's Watcher is a %T, which would be bypassed along with any key prefix "+
			"that it adds: call New first, and then wrap the Watcher that it returns", cli.Watcher)
	}
	return nil
}

// Watch watches a key or a range, as [clientv3.Watcher] describes. It returns once the
// server has the watch, the watch has failed or ctx has ended.
func (w *Watcher) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	if ctx.Err() != nil {
		return endedWatch(nil)
	}
	req, err := w.parse(key, opts)
	if err != nil {
		return endedWatch(err)
	}
	wt := &watch{createdNotify: req.CreatedNotify}
	ch := wt.mailbox.Open()
	wt.opening.Add(1)

	if sc, isNew := w.subscribe(ctx, metadataKey(ctx), wt, specOf(key, req), req.Revision); isNew {
		sc.arm(ctx)
	}
	wt.opening.Wait()
	return ch
}

func (w *Watcher) parse(key string, opts []clientv3.OpOption) (clientcompat.Watch, error) {
	if w.broken != nil {
		return clientcompat.Watch{}, w.broken
	}
	req, err := clientcompat.ParseWatch(key, opts)
	// gRPC would end the whole stream over it.
	if size := len(key) + len(req.End) + wire.CreateOverhead; err == nil && size > w.maxSend {
		err = tooLarge(size, w.maxSend)
	}
	return req, err
}

func specOf(key string, req clientcompat.Watch) wire.Spec {
	return wire.Spec{
		Key:            key,
		End:            req.End,
		PrevKV:         req.PrevKV,
		Fragment:       req.Fragment,
		ProgressNotify: req.ProgressNotify,
		FilterPut:      req.FilterPut,
		FilterDelete:   req.FilterDelete,
	}
}

func (w *Watcher) subscribe(ctx context.Context, groupKey string, wt *watch, spec wire.Spec, revision int64) (sc *scope, isNew bool) {
	done := ctx.Done()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		wt.close()
		return nil, false
	}
	isNew = w.enter(done, wt)
	wt.group = w.group(ctx, groupKey)
	wt.group.engine.Subscribe(&wt.subscriber, wt, spec, revision)
	return wt.scope, isNew
}

// RequestProgress has a progress notice sent to every watch whose context has the same
// outgoing gRPC metadata as ctx. It does not wait for them. Calls that overlap may be
// served by one notice.
func (w *Watcher) RequestProgress(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	key := metadataKey(ctx)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return errClosed
	}
	if g := w.groups[key]; g != nil {
		g.engine.RequestProgress()
	}
	return w.broken
}

// Close closes the channel of every watch, discarding backlogs, and waits for the
// Watcher's goroutines. It leaves the client's connection open, and always returns nil.
func (w *Watcher) Close() error {
	w.closeOnce.Do(func() {
		w.cancelScopes(w.refuseWatches())
		w.goroutines.Wait()
		w.reporter.close()
	})
	return nil
}

// refuseWatches marks the Watcher closed and returns the scopes that it has.
func (w *Watcher) refuseWatches() []*scope {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	return w.scopes.Values()
}

package core

import (
	"context"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Settings is what a [Watcher] is made from.
type Settings struct {
	Config
	// Budget is the limit for all backlogs together, or 0 for none.
	Budget int64
	// MaxSend is the size of the largest request.
	MaxSend int
	// Broken is the error that every watch ends with, or nil. It is set by a constructor that cannot
	// return one.
	Broken error
}

// Watcher is what a watchstream.Watcher is defined as, so other packages of this module reach it by a
// conversion. An exported or embedded field would become part of the public API.
type Watcher struct {
	broken    error
	maxSend   int
	hub       *delivery.Hub
	pool      *Pool
	expiries  expiries
	closeOnce sync.Once

	mu     mutex
	closed bool
	scopes collection.Table[<-chan struct{}, *scope]
	walks  collection.Walks[watch, *watch] // over the watches of scopes
}

// NewWatcher returns a Watcher without watches.
func NewWatcher(s Settings) *Watcher {
	w := &Watcher{broken: s.Broken, maxSend: s.MaxSend}
	w.hub = delivery.NewHub(delivery.Config{Mutex: &w.mu.plain, Reporter: s.Reporter, Budget: s.Budget})
	w.mu.hub = w.hub
	w.pool = NewPool(&w.mu, s.Config)
	return w
}

// Pool returns the Watcher's engines and streams.
func (w *Watcher) Pool() *Pool { return w.pool }

// Broken returns why no watch can work, or nil.
func (w *Watcher) Broken() error { return w.broken }

// MaxKeys returns how many bytes a watch's key and range end may have. A larger request would make
// gRPC end the whole stream, with everyone else's watches.
func (w *Watcher) MaxKeys() int { return w.maxSend - wire.CreateOverhead }

// Watch returns once the server has the watch, the watch has failed or ctx has ended.
func (w *Watcher) Watch(ctx context.Context, key string, opts []clientv3.OpOption) clientv3.WatchChan {
	if ctx.Err() != nil {
		return delivery.Ended(nil)
	}
	req, err := w.parse(key, opts)
	if err != nil {
		return delivery.Ended(err)
	}
	c := &call{createdNotify: req.CreatedNotify}
	c.opened.Add(1)
	wt := &watch{call: c}
	ch := wt.channel.Make()
	newScope := w.subscribe(ctx, wt, req)
	if newScope {
		wt.scope.arm(ctx)
	}
	c.opened.Wait()
	return ch
}

func (w *Watcher) parse(key string, opts []clientv3.OpOption) (clientcompat.Watch, error) {
	if w.broken != nil {
		return clientcompat.Watch{}, w.broken
	}
	req, err := clientcompat.ParseWatch(key, opts)
	if keys := len(req.Spec.Key) + len(req.Spec.End); err == nil && keys > w.MaxKeys() {
		err = status.Errorf(codes.ResourceExhausted, "watchstream: the watch request is larger than the client may send "+
			"(%d vs. %d bytes): shorten the key, or raise MaxCallSendMsgSize", keys+wire.CreateOverhead, w.maxSend)
	}
	return req, err
}

// subscribe starts wt, and reports whether its scope is new and must be armed.
func (w *Watcher) subscribe(ctx context.Context, wt *watch, req clientcompat.Watch) (newScope bool) {
	done, group := ctx.Done(), GroupKey(ctx)
	slot := privateSlotOf(ctx, group)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		wt.close()
		return false
	}
	newScope = w.enter(done, wt)
	wt.engine = w.pool.Engine(ctx, group)
	var sink engine.Sink = wt
	if slot != nil {
		private := &privateWatch{watch: wt, audience: engine.Audience{TrustedOnly: true}}
		slot.Store(private)
		sink = private
	}
	wt.engine.Subscribe(&wt.subscriber, sink, req.Spec, req.Revision)
	return newScope
}

// RequestProgress has a notice sent to the watches of ctx's group, or to its private watch.
func (w *Watcher) RequestProgress(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	group := GroupKey(ctx)
	slot := privateSlotOf(ctx, group)
	w.mu.Lock()
	defer w.mu.Unlock()
	switch g := w.pool.groups[group]; {
	case w.closed:
		return delivery.ErrClosed
	case g == nil:
	case slot == nil:
		g.engine.RequestProgress(nil)
	default:
		if private := slot.Load(); private != nil && private.engine == g.engine {
			g.engine.RequestProgress(&private.audience)
		}
	}
	return w.broken
}

// Close closes the channel of every watch, and waits for the Watcher's goroutines.
func (w *Watcher) Close() {
	w.closeOnce.Do(func() {
		w.cancelScopes(w.refuseWatches())
		w.hub.Close()
		w.pool.Wait()
		w.pool.Router.Close()
		w.pool.Reporter.Close()
	})
}

// refuseWatches marks the Watcher closed, and returns the scopes of the watches that it has.
func (w *Watcher) refuseWatches() []*scope {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	return w.scopes.Values()
}

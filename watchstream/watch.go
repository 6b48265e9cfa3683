package watchstream

import (
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/budget"
	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/mailbox"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// watch is one Watch call. It joins an [engine.Subscriber], whose [engine.Sink] it
// is, to a [mailbox.Mailbox], whose [mailbox.Owner] it is.
type watch struct {
	collection.Links[watch] // on its scope's list
	subscriber              engine.Subscriber
	mailbox                 mailbox.Mailbox
	group                   *group
	scope                   *scope // nil once the channel is closed, or about to be

	// opening holds the Watch call until release.
	opening       sync.WaitGroup
	released      bool
	createdNotify bool
}

// endedWatch returns a closed channel that holds err, unless that is nil.
func endedWatch(err error) clientv3.WatchChan {
	var m mailbox.Mailbox
	ch := m.Open()
	if err != nil {
		r := clientcompat.Failure(err)
		m.Offer(&r)
	}
	m.Close()
	return ch
}

func (wt *watch) release() {
	if !wt.released {
		wt.released = true
		wt.opening.Done()
	}
}

func (wt *watch) close() {
	wt.mailbox.Close()
	wt.release()
}

// Open implements [engine.Sink].
func (wt *watch) Open(h wire.Header) {
	if wt.createdNotify {
		r := clientv3.WatchResponse{Created: true}
		setHeader(&r, h)
		wt.mailbox.Offer(&r) // the channel is still empty
	}
	wt.release()
}

// Deliver implements [engine.Sink].
func (wt *watch) Deliver(b *engine.Batch, from int) bool {
	w := wt.group.watcher
	r := clientv3.WatchResponse{Events: copyEvents(b.Events[from:], w.cloneBytes)}
	setHeader(&r, b.Header)
	if wt.mailbox.Offer(&r) {
		return true
	}
	if b.Payload == nil {
		b.Payload = budget.NewPayload(payloadSize(b.Events))
	}
	if wt.mailbox.Queue(wt, &r, budget.Cost{Own: ownSize(&r), Payload: b.Payload}) {
		return true
	}
	w.reporter.report(StateChange{State: Paused, Key: wt.subscriber.Key()}, false)
	return false
}

// Progress implements [engine.Sink].
func (wt *watch) Progress(h wire.Header) bool {
	var r clientv3.WatchResponse
	setHeader(&r, h)
	return wt.mailbox.Offer(&r) || wt.mailbox.Queue(wt, &r, budget.Cost{Own: ownSize(&r)})
}

// End implements [engine.Sink].
func (wt *watch) End(e engine.Ending) {
	sc, response := wt.scope, wt.group.watcher.failure.response(e)
	wt.mailbox.End(wt, func() (clientv3.WatchResponse, bool) {
		return response(), !sc.expired() // a cancelled watch closes without an error
	})
	wt.release()
}

// Budget implements [mailbox.Owner].
func (wt *watch) Budget() *budget.Budget { return wt.group.watcher.budget }

// Go implements [mailbox.Owner].
func (wt *watch) Go(pump func()) { wt.group.watcher.goroutines.Go(pump) }

// Drained implements [mailbox.Owner].
func (wt *watch) Drained() {
	w := wt.group.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	if wt.group.engine.Resume(&wt.subscriber) {
		w.reporter.report(StateChange{State: Resumed, Key: wt.subscriber.Key()}, false)
	}
}

// Finished implements [mailbox.Owner].
func (wt *watch) Finished() {
	if disarm := wt.leaveScope(); disarm != nil {
		disarm()
	}
}

func (wt *watch) leaveScope() (disarm func() bool) {
	w := wt.group.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	if wt.scope == nil {
		return nil
	}
	return w.leave(wt)
}

package delivery

import (
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// watch is one Watch call. It is the [engine.Sink] of its subscriber and the owner of its mailbox, and
// passes what the one gets to the other.
type watch struct {
	collection.Links[watch] // on its scope's list, until its channel is closed or about to be
	subscriber              engine.Subscriber
	mailbox                 mailbox
	engine                  *engine.Engine
	scope                   *scope
	audience                *engine.Audience
	// call is nil once the Watch call has been allowed to return.
	call *call
	// endedSpec is what it watched, once the engine has ended it and no longer knows.
	endedSpec *wire.Spec

	// lane is where its errands are queued, if it has any. lastErrand is the number of its latest on
	// that lane.
	lane       *lane
	lastErrand uint64
}

// call is a Watch call that has yet to return.
type call struct {
	opened        sync.WaitGroup
	createdNotify bool
}

// Ended returns a closed channel that holds err, unless that is nil.
func Ended(err error) clientv3.WatchChan {
	var m mailbox
	ch := m.open()
	if err != nil {
		m.ch <- clientcompat.Failure(err)
	}
	m.close()
	return ch
}

func (wt *watch) release() {
	if wt.call != nil {
		wt.call.opened.Done()
		wt.call = nil
	}
}

func (wt *watch) close() {
	if wt.busy() {
		wt.scope.hub.send(errand{watch: wt})
	} else {
		wt.mailbox.close()
	}
	wt.release()
}

// Audience implements [engine.Sink].
func (wt *watch) Audience() *engine.Audience { return wt.audience }

// Open implements [engine.Sink].
func (wt *watch) Open(h wire.Header) {
	if wt.call.createdNotify {
		wt.mailbox.putCreated(wt, h)
	}
	wt.release()
}

// Deliver implements [engine.Sink].
func (wt *watch) Deliver(b *batch.Batch, from int) bool {
	h := wt.scope.hub
	if wt.mailbox.full(true) {
		h.reporter.Report(report.Change{State: report.Paused, Key: wt.subscriber.Key()})
		return false
	}
	h.send(errand{watch: wt, batch: b, from: from})
	return true
}

// Full implements [engine.Sink].
func (wt *watch) Full() bool { return wt.mailbox.full(false) }

// Progress implements [engine.Sink].
func (wt *watch) Progress(header wire.Header, _ uint64) bool {
	h := wt.scope.hub
	if wt.mailbox.full(true) {
		return false
	}
	h.send(errand{watch: wt, batch: &batch.Batch{Header: header}})
	return true
}

// Checkpoint implements [engine.Sink]. A watch with anything unread gets none, so they cannot pile up.
func (wt *watch) Checkpoint(header wire.Header) {
	if !wt.busy() && wt.mailbox.empty() {
		wt.scope.hub.send(errand{watch: wt, batch: &batch.Batch{Header: header}})
	}
}

// End implements [engine.Sink].
func (wt *watch) End(e engine.Ending) {
	wt.endedSpec = e.Spec
	final := wt.scope.hub.failure.response(e)
	last := lastResponse(func() (clientv3.WatchResponse, bool) {
		return final(), !wt.scope.expired() // a cancelled watch closes without an error
	})
	wt.scope.hub.send(errand{watch: wt, last: &last})
	wt.release()
}

// lastResponse makes the response that ends a watch, or reports false if there is to be none.
type lastResponse func() (clientv3.WatchResponse, bool)

func (wt *watch) post() *post { return &wt.scope.hub.post }

func (wt *watch) drained() {
	h := wt.scope.hub
	h.Lock()
	defer h.Unlock()
	if key := wt.subscriber.Key(); wt.engine.Resume(&wt.subscriber) {
		h.reporter.Report(report.Change{State: report.Resumed, Key: key})
	}
}

func (wt *watch) overdue(u Unread, others int) {
	h := wt.scope.hub
	h.Lock()
	defer h.Unlock()
	if wt.Linked() { // or else it has just been cancelled
		h.reporter.Unread(wt.status().Spec.Key, u.Age, u.Events, others)
	}
}

func (wt *watch) finished() {
	if disarm := wt.leaveScope(); disarm != nil {
		disarm()
	}
}

func (wt *watch) leaveScope() (disarm func() bool) {
	h := wt.scope.hub
	h.Lock()
	defer h.Unlock()
	if !wt.Linked() {
		return nil
	}
	return h.leave(wt)
}

package delivery

import (
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// watch is one Watch call. It joins an [engine.Subscriber], whose [engine.Sink] it
// is, to a [Mailbox], whose [Owner] it is.
type watch struct {
	collection.Links[watch] // on its scope's list
	subscriber              engine.Subscriber
	mailbox                 Mailbox
	hub                     *Hub
	engine                  *engine.Engine
	scope                   *scope // nil once the channel is closed, or about to be

	// opening holds the Watch call until release.
	opening       sync.WaitGroup
	released      bool
	createdNotify bool
}

// Ended returns a closed channel that holds err, unless that is nil.
func Ended(err error) clientv3.WatchChan {
	var m Mailbox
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
	h := wt.hub
	r := clientv3.WatchResponse{Events: copyEvents(b.Events[from:], h.CloneBytes)}
	setHeader(&r, b.Header)
	if wt.mailbox.Offer(&r) {
		return true
	}
	if h.batch != b.Serial {
		h.batch, h.payload = b.Serial, NewPayload(payloadSize(b.Events))
	}
	if wt.mailbox.Queue(wt, &r, Cost{Own: ownSize(&r), Payload: h.payload}) {
		return true
	}
	h.Reporter.Report(report.Change{State: report.Paused, Key: wt.subscriber.Key()})
	return false
}

// Progress implements [engine.Sink].
func (wt *watch) Progress(h wire.Header) bool {
	var r clientv3.WatchResponse
	setHeader(&r, h)
	return wt.mailbox.Offer(&r) || wt.mailbox.Queue(wt, &r, Cost{Own: ownSize(&r)})
}

// End implements [engine.Sink].
func (wt *watch) End(e engine.Ending) {
	sc, response := wt.scope, wt.hub.failure.response(e)
	wt.mailbox.End(wt, func() (clientv3.WatchResponse, bool) {
		return response(), !sc.expired() // a cancelled watch closes without an error
	})
	wt.release()
}

// Budget implements [Owner].
func (wt *watch) Budget() *Budget { return wt.hub.budget }

// Go implements [Owner].
func (wt *watch) Go(pump func()) { wt.hub.goroutines.Go(pump) }

// Drained implements [Owner].
func (wt *watch) Drained() {
	h := wt.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if wt.engine.Resume(&wt.subscriber) {
		h.Reporter.Report(report.Change{State: report.Resumed, Key: wt.subscriber.Key()})
	}
}

// Finished implements [Owner].
func (wt *watch) Finished() {
	if disarm := wt.leaveScope(); disarm != nil {
		disarm()
	}
}

func (wt *watch) leaveScope() (disarm func() bool) {
	h := wt.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	if wt.scope == nil {
		return nil
	}
	return h.leave(wt)
}

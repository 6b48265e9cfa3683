package core

import (
	"sync"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// watch is one Watch call. It joins a subscriber, whose [engine.Sink] it is, to a channel, whose
// [delivery.Watch] it is. There may be millions, so it holds only what an idle watch needs.
type watch struct {
	collection.Links[watch] // on its scope's list, until its channel is closed or about to be
	subscriber              engine.Subscriber
	channel                 delivery.Channel
	engine                  *engine.Engine
	scope                   *scope
	// call is nil once the Watch call has been allowed to return. The engine calls Open at most once,
	// and never after End or a cancel, so Open can rely on it.
	call *call
}

// call is a Watch call that has yet to return.
type call struct {
	opened        sync.WaitGroup
	createdNotify bool
}

func (wt *watch) letCallReturn() {
	if wt.call != nil {
		wt.call.opened.Done()
		wt.call = nil
	}
}

func (wt *watch) close() {
	wt.channel.Close()
	wt.letCallReturn()
}

func (wt *watch) status() delivery.Status {
	st := delivery.Status{Status: wt.subscriber.Status(), Unread: wt.channel.Unread()}
	if spec, ended := wt.channel.EndedSpec(); ended {
		st.Spec = spec
	}
	return st
}

// Audience implements [engine.Sink].
func (wt *watch) Audience() *engine.Audience { return nil }

// Open implements [engine.Sink].
func (wt *watch) Open(h wire.Header) {
	if wt.call.createdNotify {
		wt.channel.Created(wt, h)
	}
	wt.letCallReturn()
}

// Deliver implements [engine.Sink].
func (wt *watch) Deliver(b *batch.Batch, from int) int { return wt.channel.Deliver(wt, b, from) }

// Full implements [engine.Sink].
func (wt *watch) Full() bool { return wt.channel.Full() }

// Progress implements [engine.Sink].
func (wt *watch) Progress(h wire.Header, _ uint64) bool { return wt.channel.Progress(wt, h) }

// Checkpoint implements [engine.Sink].
func (wt *watch) Checkpoint(h wire.Header) { wt.channel.Checkpoint(wt, h) }

// End implements [engine.Sink].
func (wt *watch) End(e engine.Ending) {
	wt.channel.End(wt, e)
	wt.letCallReturn()
}

// Hub implements [delivery.Watch].
func (wt *watch) Hub() *delivery.Hub { return wt.scope.watcher.hub }

// Key implements [delivery.Watch].
func (wt *watch) Key() string { return wt.subscriber.Key() }

// Resume implements [delivery.Watch].
func (wt *watch) Resume() (paused bool) { return wt.engine.Resume(&wt.subscriber) }

// Cancelled implements [delivery.Watch].
func (wt *watch) Cancelled() bool { return wt.scope.expired() }

// Finished implements [delivery.Watch].
func (wt *watch) Finished() {
	w := wt.scope.watcher
	var disarm func() bool
	w.mu.Lock()
	if wt.Linked() { // or else it has just been cancelled
		disarm = w.leave(wt)
	}
	w.mu.Unlock()
	if disarm != nil {
		disarm()
	}
}

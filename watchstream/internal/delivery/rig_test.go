package delivery

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// rig is a hub whose engine is played by the test. It must be used in a synctest bubble.
type rig struct {
	*Hub
	logs     *observer.ObservedLogs
	watches  []*testWatch
	revision int64
}

type testWatch struct {
	hub     *Hub
	channel Channel
	ch      clientv3.WatchChan

	// Guarded by the hub's mutex.
	paused, closed    bool
	resumes, finishes int
}

func (w *testWatch) Hub() *Hub       { return w.hub }
func (w *testWatch) Key() string     { return "k" }
func (w *testWatch) Cancelled() bool { return false }

func (w *testWatch) Resume() (paused bool) {
	paused, w.paused = w.paused, false
	w.resumes++
	return paused
}

func (w *testWatch) Finished() {
	w.hub.lock()
	defer w.hub.unlock()
	w.closed = true
	w.finishes++
}

func (w *testWatch) deliver(b *batch.Batch) (taken int) {
	taken = w.channel.Deliver(w, b, 0)
	w.paused = taken < len(b.Events)
	return taken
}

func (w *testWatch) end() {
	w.channel.End(w, engine.Ending{CompactRevision: 1, Spec: &wire.Spec{Key: "ended"}})
}

func (w *testWatch) close() {
	if !w.closed {
		w.closed = true
		w.channel.Close()
	}
}

// readAll reads the channel to its end. It returns the revision of each event, and 0 for an error.
func (w *testWatch) readAll() (got []int64) {
	for r := range w.ch {
		for _, ev := range r.Events {
			got = append(got, ev.Kv.ModRevision)
		}
		if r.Err() != nil {
			got = append(got, 0)
		}
	}
	return got
}

// take reads that many responses, and waits for what follows from that.
func (w *testWatch) take(responses int) {
	for range responses {
		<-w.ch
	}
	synctest.Wait()
}

func newRig(t *testing.T, budget int64, watches int) *rig {
	core, logs := observer.New(zap.WarnLevel)
	reporter := report.New(zap.New(core), nil)
	t.Cleanup(reporter.Close)
	r := &rig{Hub: NewHub(Config{Mutex: new(sync.Mutex), Reporter: reporter, Budget: budget}), logs: logs}
	r.copiers.limit = 4 // whatever the number of cores
	for range watches {
		w := &testWatch{hub: r.Hub}
		w.ch = w.channel.Make()
		r.watches = append(r.watches, w)
	}
	t.Cleanup(func() {
		r.each((*testWatch).close)
		r.Close()
	})
	return r
}

func (r *rig) locked(do func()) {
	r.mu.Lock()
	defer r.unlock()
	do()
}

// each calls do for every watch, all under the mutex.
func (r *rig) each(do func(*testWatch)) {
	r.locked(func() {
		for _, w := range r.watches {
			do(w)
		}
	})
}

// nextBatch returns one event for each of the next n revisions, with a value of that size.
func (r *rig) nextBatch(n, size int) *batch.Batch {
	b, value := new(batch.Batch), make([]byte, size)
	for range n {
		r.revision++
		b.Events = append(b.Events, &mvccpb.Event{Kv: &mvccpb.KeyValue{ModRevision: r.revision, Value: value}})
	}
	b.Header.Revision = r.revision
	return b
}

// put gives every watch n batches of one event, and waits until they have gone as far as they can.
func (r *rig) put(n int) {
	for range n {
		b := r.nextBatch(1, 0)
		r.each(func(w *testWatch) { w.deliver(b) })
	}
	synctest.Wait()
}

// offer gives w a batch of one event of that size, and reports whether it was taken.
func (r *rig) offer(w *testWatch, size int) (taken bool) {
	r.locked(func() { taken = w.deliver(r.nextBatch(1, size)) == 1 })
	synctest.Wait()
	return taken
}

// fillUp offers w batches until it is paused, and returns how many it took.
func (r *rig) fillUp(w *testWatch, size int) (n int) {
	for r.offer(w, size) {
		n++
	}
	return n
}

// pass lets the bubble's clock run.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

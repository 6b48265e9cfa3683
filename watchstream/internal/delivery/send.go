package delivery

import (
	"runtime"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
)

// The engine only queues references. Responses are copied and sent without the mutex, by one of three:
//
//   - The goroutine that called the engine serves the first few backlogs, when it calls Flush. So a lone
//     watch waits for no other goroutine.
//   - Copiers, up to one for each core, serve the rest. So a write to a key with a million watches holds
//     up no other key.
//   - A backlog whose channel is full gets a goroutine of its own, until its queue is empty.
//
// Only one of them has a backlog at any time, which keeps its responses in order.

const (
	// maxFlushed is how many backlogs the caller of Flush serves.
	maxFlushed = 16
	// maxCopied is how many a copier serves before it yields.
	maxCopied = 128
)

// copiers has the backlogs that wait to be served.
type copiers struct {
	// first is for the holder of the mutex, and rest for the copiers.
	first, rest    waiting
	running, limit int
}

type waiting struct {
	backlogs backlogList
	count    int
}

func (w *waiting) push(b *backlog) {
	w.backlogs.Push(b)
	w.count++
}

func (w *waiting) pop() *backlog {
	b := w.backlogs.Front()
	w.backlogs.Remove(b)
	w.count--
	return b
}

// transfer is one response on its way from a queue to a channel. It has all that its sender needs
// while it does not hold the mutex.
type transfer struct {
	backlog  *backlog
	ch       chan<- clientv3.WatchResponse
	batch    *batch.Batch
	from, to int
	bytes    int64
	// stop is the backlog's, if the response is left to its goroutine.
	stop <-chan struct{}
}

// assign gives b to the holder of the mutex or to the copiers.
func (h *Hub) assign(b *backlog) {
	c := &h.copiers
	if c.first.count < maxFlushed {
		c.first.push(b)
		return
	}
	c.rest.push(b)
	if c.running < c.limit && c.rest.count > c.running*maxCopied {
		c.running++
		h.goroutines.Go(h.runCopier)
	}
}

// Flush sends the responses that are the caller's to send. It releases the mutex meanwhile, and never
// waits for a consumer.
func (h *Hub) Flush() {
	h.resumeAhead()
	for h.copiers.first.count > 0 {
		var transfers [maxFlushed]transfer
		h.goroutines.Add(1) // Close must wait for these channels too
		// What is left of a backlog must not wait behind a fan-out, nor keep the caller here.
		h.serve(&h.copiers.first, transfers[:0], (*backlog).startGoroutine)
		h.goroutines.Done()
	}
}

func (h *Hub) runCopier() {
	transfers := make([]transfer, 0, maxCopied)
	h.mu.Lock()
	defer h.unlock()
	for h.copiers.rest.count > 0 {
		h.serve(&h.copiers.rest, transfers, h.copiers.rest.push)
		h.Flush()
	}
	h.copiers.running--
}

// serve sends one response each for as many backlogs as transfers has room for. It releases the mutex
// meanwhile. Those that have more to send are passed to more.
func (h *Hub) serve(from *waiting, transfers []transfer, more func(*backlog)) {
	for range min(from.count, cap(transfers)) {
		b := from.pop()
		if b.over() {
			b.finish()
			continue
		}
		t := b.next()
		if len(t.ch) > 0 {
			t.stop = b.block()
		}
		transfers = append(transfers, t)
	}

	h.mu.Unlock()
	h.send(transfers)
	h.mu.Lock()

	for _, t := range transfers {
		if t.stop != nil {
			continue
		}
		hasMore := t.backlog.sent(t)
		if hasMore {
			more(t.backlog)
		}
	}
	clear(transfers)
}

// send is called without the mutex.
func (h *Hub) send(transfers []transfer) {
	for _, t := range transfers {
		if t.stop == nil {
			t.ch <- response(t.batch, t.from, t.to) // it was empty, and has no other sender
		} else {
			h.start(t)
		}
	}
	if len(transfers) == maxCopied {
		runtime.Gosched() // let the woken consumers run now, or another watch's consumer would queue behind them all
	}
}

// block says that the backlog is about to get its own goroutine, and returns what stops that.
func (b *backlog) block() <-chan struct{} {
	b.state = blocked
	if b.stop == nil {
		b.stop = make(chan struct{})
	}
	return b.stop
}

func (b *backlog) startGoroutine() {
	t := b.next()
	t.stop = b.block()
	b.hub.start(t)
}

// start runs the goroutine of a blocked backlog, whose first response is t.
func (h *Hub) start(t transfer) {
	h.goroutines.Go(func() {
		for more := true; more; {
			select {
			case t.ch <- response(t.batch, t.from, t.to):
			case <-t.stop:
			}
			more = h.advance(&t)
		}
	})
}

// advance replaces t, which has been sent or discarded, with the next transfer of its backlog. It
// reports false if there is none. It takes the mutex.
func (h *Hub) advance(t *transfer) bool {
	h.lock()
	defer h.unlock()
	b := t.backlog
	hasMore := b.sent(*t)
	if hasMore {
		*t = b.next()
		t.stop = b.stop
	}
	return hasMore
}

// finish closes the channel of a backlog that is over. A watch that has ended first gets its last
// response.
func (b *backlog) finish() {
	if b.cancelled {
		b.close()
		return
	}
	h, w, ch, last, stop := b.hub, b.watch, b.channel.ch, b.ending.response, b.block()
	h.goroutines.Go(func() {
		r := last()
		if !w.Cancelled() { // a cancelled watch closes without an error
			select {
			case ch <- r:
			case <-stop:
			}
		}
		w.Finished()
		h.lock()
		defer h.unlock()
		b.close()
	})
}

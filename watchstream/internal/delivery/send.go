package delivery

import (
	"runtime"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// The engine only queues references. Responses are copied and sent without the mutex, by one of three:
//
//   - The goroutine that called the engine serves the first few channels, when it calls Flush. So a lone
//     watch waits for no other goroutine.
//   - Copiers, up to one for each core, serve the rest. So a write to a key with a million watches holds
//     up no other key.
//   - A channel that is full, or has more to send than the one response that Flush gave it, gets a
//     goroutine of its own until its queue is empty.
//
// Only one of them has a channel at any time, which keeps its responses in order.

const (
	// maxFlushed is how many channels the caller of Flush serves.
	maxFlushed = 16
	// maxCopied is how many a copier serves before it yields.
	maxCopied = 128
)

// copiers has the channels that wait to be served.
type copiers struct {
	// first is for the holder of the mutex, and rest for the copiers.
	first, rest    collection.FIFO[turn]
	running, limit int
}

// turn is a channel's claim to have one response sent.
type turn struct {
	channel *Channel
	watch   Watch
	// The response is batch.Events[from:]. If batch is nil, it is the next of the channel's queue.
	batch *batch.Batch
	from  int
}

// transfer is one response on its way to a channel. It has all that its sender needs while it does not
// hold the mutex.
type transfer struct {
	turn
	to int
	// queued is set if the response is from the queue. bytes has then been counted for its copy.
	queued bool
	bytes  int64
	// stop is the backlog's, if the response is left to the channel's own goroutine.
	stop <-chan struct{}
}

// response makes the watch's copy. It is called without the mutex.
func (t transfer) response() clientv3.WatchResponse { return response(t.batch, t.from, t.to) }

// assign gives a turn to the holder of the mutex or to the copiers.
func (h *Hub) assign(t turn) {
	c := &h.copiers
	if c.first.Len() < maxFlushed {
		c.first.Push(t)
		return
	}
	c.rest.Push(t)
	if c.running < c.limit && c.rest.Len() > c.running*maxCopied {
		c.running++
		h.goroutines.Go(h.runCopier)
	}
}

// Flush sends the responses that are the caller's to send. It releases the mutex meanwhile, and never
// waits for a consumer.
func (h *Hub) Flush() {
	h.resumeAhead()
	for h.copiers.first.Len() > 0 {
		var transfers [maxFlushed]transfer
		h.goroutines.Add(1) // Close must wait for these channels too
		// What is left of a backlog must not wait behind a fan-out, nor keep the caller here.
		h.serve(&h.copiers.first, transfers[:0], (*backlog).startGoroutine)
		h.goroutines.Done()
	}
}

func (h *Hub) runCopier() {
	var transfers [maxCopied]transfer
	turns := &h.copiers.rest
	h.mu.Lock()
	defer h.unlock()
	for turns.Len() > 0 {
		h.serve(turns, transfers[:0], func(b *backlog) { turns.Push(b.turn()) })
		h.Flush()
	}
	h.copiers.running--
}

// serve takes as many turns as transfers has room for. It releases the mutex while it sends. The
// backlogs that have more to send are passed to more.
func (h *Hub) serve(turns *collection.FIFO[turn], transfers []transfer, more func(*backlog)) {
	for range min(turns.Len(), cap(transfers)) {
		switch t := turns.Pop(); {
		case t.batch != nil:
			transfers = append(transfers, transfer{turn: t, to: len(t.batch.Events)})
		case t.channel.backlog.over():
			t.channel.backlog.finish()
		case len(t.channel.ch) > 0:
			transfers = append(transfers, t.channel.backlog.nextBlocked())
		default:
			transfers = append(transfers, t.channel.backlog.next())
		}
	}

	h.mu.Unlock()
	h.send(transfers)
	h.mu.Lock()

	for _, t := range transfers {
		switch c := t.channel; {
		case t.stop != nil: // the channel now belongs to its own goroutine
		case c.backlog == nil && !c.cancelled && len(c.ch) == 0: // a consumer was waiting, which is the usual case
			c.state = idle
		default:
			b := c.backlogFor(t.watch)
			hasMore := b.sent(t)
			if hasMore {
				more(b)
			}
		}
	}
}

// send is called without the mutex.
func (h *Hub) send(transfers []transfer) {
	for _, t := range transfers {
		if t.stop == nil {
			t.channel.ch <- t.response() // it was empty, and has no other sender
			continue
		}
		// Copying would make the goroutine's stack grow, and there may be a million that then only wait.
		r := t.response()
		h.goroutines.Go(func() { h.sendBlocked(t, r) })
	}
	if len(transfers) == maxCopied {
		runtime.Gosched() // let the woken consumers run now, or another watch's consumer would queue behind them all
	}
}

// block says that the channel is about to get its own goroutine, and returns what stops that.
func (b *backlog) block() <-chan struct{} {
	b.channel.state = blocked
	if b.stop == nil {
		b.stop = make(chan struct{})
	}
	return b.stop
}

// nextBlocked is next for the channel's own goroutine.
func (b *backlog) nextBlocked() transfer {
	t := b.next()
	t.stop = b.block()
	return t
}

func (b *backlog) startGoroutine() {
	h, t := b.hub, b.nextBlocked()
	h.goroutines.Go(func() { h.sendBlocked(t, t.response()) })
}

// sendBlocked is the goroutine of a blocked channel. It begins with r, which is the response of t.
func (h *Hub) sendBlocked(t transfer, r clientv3.WatchResponse) {
	for {
		select {
		case t.channel.ch <- r:
		case <-t.stop:
		}
		hasMore := h.advance(&t)
		if !hasMore {
			return
		}
		r = t.response()
	}
}

// advance replaces t, which has been sent or discarded, with the next transfer of its channel. It
// reports false if there is none. It takes the mutex.
func (h *Hub) advance(t *transfer) bool {
	h.lock()
	defer h.unlock()
	b := t.channel.backlog
	hasMore := b.sent(*t)
	if hasMore {
		*t = b.nextBlocked()
	}
	return hasMore
}

// finish closes the channel of a backlog that is over. A watch that has ended first gets its last
// response.
func (b *backlog) finish() {
	if b.channel.cancelled {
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

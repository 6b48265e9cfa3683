// Package control is a stream's unbounded control queue and its cancel coalescer.
//
// The watch protocol has no batch cancel, so coalescing means sending fewer
// cancels and keeping the rest out of the way: an unsent create can be withdrawn,
// creates overtake cancels, only a window of cancels is on the wire at a time, and
// those still queued when the stream ends are never sent.
package control

import "github.com/watchstream/etcdwatch/watchstream/internal/collection"

// Window is the most cancels that may be sent and not yet read by the server. It
// bounds what a new watch can find ahead of it in the transport's buffers.
const Window = 256

// Counters accumulates over all the queues of a Watcher.
type Counters struct {
	Depth, Peak                   int
	CancelsSent, CancelsCoalesced uint64
}

// Mark is a position in the sequence of sent cancels.
//
// A server does not answer every cancel, but it reads requests in order and
// answers every create. So a create carries a mark, and its answer acknowledges
// the cancels before it.
type Mark uint64

// Queue holds the requests that wait for a stream's sender. Putting one on it never
// blocks. It is not safe for concurrent use.
type Queue[C any, P collection.Node[C]] struct {
	counters *Counters
	creates  collection.List[C, P]
	cancels  collection.FIFO[int64]
	// read <= marked <= sent <= read+Window
	read, marked, sent Mark
}

// New returns an empty queue that reports to counters.
func New[C any, P collection.Node[C]](counters *Counters) Queue[C, P] {
	return Queue[C, P]{counters: counters}
}

// Create queues a create.
func (q *Queue[C, P]) Create(c P) {
	q.creates.Push(c)
	q.grew()
}

// NextCreate returns the oldest create, or nil. It stays queued until [Queue.Remove].
func (q *Queue[C, P]) NextCreate() P { return q.creates.Front() }

// Remove takes out a create, to send it or to withdraw it.
func (q *Queue[C, P]) Remove(c P) {
	q.creates.Remove(c)
	q.counters.Depth--
}

// Cancel queues a cancel of the server's watch id.
func (q *Queue[C, P]) Cancel(id int64) {
	q.cancels.Push(id)
	q.grew()
}

// CancelReady reports whether a cancel is queued and the window has room for it.
func (q *Queue[C, P]) CancelReady() bool {
	return q.cancels.Len() > 0 && q.sent-q.read < Window
}

// TakeCancel removes the oldest cancel, to send it. [Queue.CancelReady] must hold.
func (q *Queue[C, P]) TakeCancel() int64 {
	q.sent++
	q.counters.Depth--
	q.counters.CancelsSent++
	return q.cancels.Pop()
}

// NeedsMark reports whether the window will close unless a mark is sent.
func (q *Queue[C, P]) NeedsMark() bool { return q.sent-q.marked >= Window/2 }

// Mark returns the mark for a create that is being sent.
func (q *Queue[C, P]) Mark() Mark {
	q.marked = q.sent
	return q.marked
}

// Acknowledge records that the create that carried m was answered.
func (q *Queue[C, P]) Acknowledge(m Mark) { q.read = m }

// DropCancels forgets all cancels, because the end of the stream stands for them.
func (q *Queue[C, P]) DropCancels() {
	q.counters.Depth -= q.cancels.Len()
	q.counters.CancelsCoalesced += uint64(q.cancels.Len())
	*q = Queue[C, P]{counters: q.counters, creates: q.creates}
}

func (q *Queue[C, P]) grew() {
	q.counters.Depth++
	q.counters.Peak = max(q.counters.Peak, q.counters.Depth)
}

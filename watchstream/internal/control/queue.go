// Package control queues the create and cancel requests that wait to be sent on a watch stream. The
// queue has no limit, so adding to it never blocks.
//
// The watch protocol cannot cancel in batches. So the queue sends fewer cancels, and keeps the rest
// from delaying new watches:
//   - A create that has not been sent can be withdrawn, and then needs no cancel.
//   - Creates overtake cancels.
//   - At most [Window] cancels are in flight.
//   - Cancels that are still queued when the stream ends are never sent.
package control

import "github.com/watchstream/etcdwatch/watchstream/internal/collection"

// Window is the most cancels that may have been sent but not yet read by the server. It limits how
// much a new watch's create has to wait behind in the transport's buffers.
const Window = 256

// Counters holds the totals of all the queues of a Watcher.
type Counters struct {
	Depth, Peak                   int
	CancelsSent, CancelsCoalesced uint64
}

// Mark is a position in the sequence of sent cancels.
//
// A server does not answer every cancel, but it reads requests in order and answers every create.
// So the sender notes a mark with each create, and the answer to that create shows that the server
// has read the cancels before the mark.
type Mark uint64

// Cancel is a request to free a watcher's id. If Sweep is set, the id is free already, and is first to
// be created again: that makes etcd let go of the responses that it still holds for it.
type Cancel struct {
	ID    int64
	Sweep bool
}

// Queue holds the requests that wait for a stream's sender. Putting one on it never
// blocks. It is not safe for concurrent use.
type Queue[C any, P collection.Node[C]] struct {
	counters *Counters
	creates  collection.List[C, P]
	cancels  collection.FIFO[Cancel]
	// Counts of cancels: known to be read, followed by a create, and sent.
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

// Cancel queues a cancel.
func (q *Queue[C, P]) Cancel(c Cancel) {
	q.cancels.Push(c)
	q.grew()
}

// CancelReady reports whether a cancel is queued and the window has room for it.
func (q *Queue[C, P]) CancelReady() bool {
	return q.cancels.Len() > 0 && q.sent-q.read < Window
}

// TakeCancel removes the oldest cancel, to send it. [Queue.CancelReady] must hold.
func (q *Queue[C, P]) TakeCancel() Cancel {
	q.sent++
	q.counters.Depth--
	q.counters.CancelsSent++
	return q.cancels.Pop()
}

// NeedsMark reports whether half a window of cancels has been sent since the last create. The
// sender must then send a create or a probe, or nothing would acknowledge them.
func (q *Queue[C, P]) NeedsMark() bool { return q.sent-q.marked >= Window/2 }

// Mark returns the mark for a create that is being sent.
func (q *Queue[C, P]) Mark() Mark {
	q.marked = q.sent
	return q.marked
}

// Acknowledge records that the create that carried m was answered.
func (q *Queue[C, P]) Acknowledge(m Mark) { q.read = m }

// DropCancels forgets all cancels. Call it when the stream ends, which cancels every watch on it.
func (q *Queue[C, P]) DropCancels() {
	q.counters.Depth -= q.cancels.Len()
	q.counters.CancelsCoalesced += uint64(q.cancels.Len())
	*q = Queue[C, P]{counters: q.counters, creates: q.creates}
}

func (q *Queue[C, P]) grew() {
	q.counters.Depth++
	q.counters.Peak = max(q.counters.Peak, q.counters.Depth)
}

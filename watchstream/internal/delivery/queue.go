package delivery

import (
	"reflect"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
)

// minPart is the size up to which a batch is never cut. It is above that of etcd's fragments, so a
// watch that is fetching them loses none to a cut.
const minPart = 4 << 20

// Reference is what a consumer is to get of one batch: the header, and the events from the index From.
type Reference struct {
	Batch *batch.Batch
	From  int
	// repeat is set if the account has counted the batch for an earlier reference.
	repeat bool
}

var referenceSize = int64(reflect.TypeFor[Reference]().Size())

func (r Reference) events() int { return len(r.Batch.Events) - r.From }

// size is what r adds to its account.
func (r Reference) size() int64 {
	if r.repeat {
		return referenceSize
	}
	return r.Batch.Size()
}

// queue holds the references that wait for one consumer, in order, each with a label of type L. A
// reference counts against the budget from when it is pushed until it is released, after it is popped.
type queue[L comparable] struct {
	account
	runs collection.FIFO[run[L]]
	// references and events count what has not been released.
	references, events int
}

// run is a reference, followed by one to each batch that is linked behind its own, up to last.
type run[L comparable] struct {
	label L
	first Reference
	last  *batch.Batch
}

// runSize is doubled because a FIFO is half empty on average.
func (*queue[L]) runSize() int64 { return 2 * int64(reflect.TypeFor[run[L]]().Size()) }

// fit returns a reference to as much of b.Events[from:] as there is room for. One response of etcd can
// have gigabytes of history, so taking or refusing it whole would keep to no bound. A batch that
// another queue holds takes no more room.
func fit(b *batch.Batch, from int, room int64) Reference {
	room = max(room, minPart)
	if b.Holders > 0 || b.Size() <= room {
		return Reference{Batch: b, From: from}
	}
	return Reference{Batch: b.Part(from, room)}
}

func (q *queue[L]) empty() bool { return q.runs.Len() == 0 }

func (q *queue[L]) push(label L, r Reference) {
	q.hold(r)
	if !q.empty() && q.runs.Back().label == label && r.From == 0 && !r.repeat {
		back := q.runs.Back()
		back.last.Link(r.Batch)
		if back.last.Next() == r.Batch {
			back.last = r.Batch
			return
		}
	}
	q.own(q.runSize())
	q.runs.Push(run[L]{label: label, first: r, last: r.Batch})
}

// front returns the oldest reference. The queue must not be empty.
func (q *queue[L]) front() Reference { return q.runs.First().first }

// skip takes the first n events off the oldest reference, which must have more.
func (q *queue[L]) skip(n int) {
	q.runs.First().first.From += n
	q.events -= n
}

// pop removes the oldest reference. The queue must not be empty.
func (q *queue[L]) pop() (L, Reference) {
	oldest := q.runs.First()
	label, r := oldest.label, oldest.first
	if r.Batch == oldest.last {
		q.runs.Pop()
		q.own(-q.runSize())
	} else {
		oldest.first = Reference{Batch: r.Batch.Next()}
	}
	return label, r
}

func (q *queue[L]) hold(r Reference) {
	q.hub.stamp(r.Batch)
	q.hub.budget.hold(r.Batch)
	q.add(r.size())
	q.references++
	q.events += r.events()
}

func (q *queue[L]) release(r Reference) {
	q.hub.budget.release(r.Batch)
	q.add(-r.size())
	q.references--
	q.events -= r.events()
}

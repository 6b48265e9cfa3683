package delivery

import (
	"container/heap"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/report"
)

// A paused watch is resumed when its queue is empty, and its consumer then waits about 100 ms for etcd.
// One goroutine that reads many paused watches in turn would wait that long for each. So as the budget
// frees, paused watches are also resumed ahead of their consumers.
//
// If such a watch is paused again, what etcd sent is wasted. Two rules keep that rare. Room is reserved
// for its backlog to double, and it is resumed ahead only once until its queue has been empty.

// maxAheadShare is the largest part of the budget, as a divisor, that a backlog may hold and be resumed
// ahead. Few can be larger, so waiting for each is cheap, and room for one might never come.
const maxAheadShare = 8

// pausedBacklogs has the backlogs that may be resumed ahead.
type pausedBacklogs struct {
	oldestFirst backlogHeap
	// reserved is the sum over all backlogs.
	reserved int64
}

// add takes a backlog whose watch has just been paused.
func (p *pausedBacklogs) add(b *backlog) {
	if b.place == 0 && b.reserved == 0 && b.bytes <= b.hub.budget.limit/maxAheadShare {
		heap.Push(&p.oldestFirst, pausedBacklog{b, b.front().Batch.QueuedAt})
	}
}

// forget takes b out, and gives up the room that was reserved for it.
func (p *pausedBacklogs) forget(b *backlog) {
	if b.place > 0 {
		heap.Remove(&p.oldestFirst, b.place-1)
	}
	p.reserved -= b.reserved
	b.reserved = 0
}

// resumeAhead resumes up to a slice of the paused watches that there is room for. It begins with the
// oldest backlog, as the best guess at what is read next.
func (h *Hub) resumeAhead() {
	p := &h.paused
	for n := 0; n < slice && len(p.oldestFirst) > 0; n++ {
		b := p.oldestFirst[0].backlog
		if p.reserved+b.bytes > h.budget.left() {
			return
		}
		p.forget(b)
		b.reserved, b.refused = b.bytes, false
		p.reserved += b.reserved
		h.resume(b.watch)
	}
}

func (h *Hub) resume(w Watch) {
	key := w.Key()
	paused := w.Resume()
	if paused {
		h.reporter.Report(report.Change{State: report.Resumed, Key: key})
	}
}

type pausedBacklog struct {
	backlog  *backlog
	queuedAt time.Duration
}

// backlogHeap implements [heap.Interface], and keeps the place of each backlog up to date.
type backlogHeap []pausedBacklog

func (h *backlogHeap) Len() int           { return len(*h) }
func (h *backlogHeap) Less(i, j int) bool { return (*h)[i].queuedAt < (*h)[j].queuedAt }

func (h *backlogHeap) Swap(i, j int) {
	s := *h
	s[i], s[j] = s[j], s[i]
	s[i].backlog.place, s[j].backlog.place = i+1, j+1
}

func (h *backlogHeap) Push(x any) {
	paused := x.(pausedBacklog)
	*h = append(*h, paused)
	paused.backlog.place = len(*h)
}

func (h *backlogHeap) Pop() any {
	s, last := *h, len(*h)-1
	s[last].backlog.place = 0
	s[last] = pausedBacklog{}
	*h = s[:last]
	if last == 0 {
		*h = nil // which gives the memory back
	}
	return nil
}

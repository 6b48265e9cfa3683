package collection

const (
	minRing = 4
	// A ring no larger than this is not worth shrinking.
	smallRing = 512
)

// FIFO is an unbounded queue.
type FIFO[T any] struct {
	ring    []T // its length is zero or a power of two
	head, n int
}

// Len returns the number of queued items.
func (q *FIFO[T]) Len() int { return q.n }

// Push appends v.
func (q *FIFO[T]) Push(v T) {
	if q.n == len(q.ring) {
		q.resize(max(minRing, 2*q.n))
	}
	q.ring[(q.head+q.n)&(len(q.ring)-1)] = v
	q.n++
}

// Front returns the oldest item. The queue must not be empty.
func (q *FIFO[T]) Front() T { return q.ring[q.head] }

// First returns the place of the oldest item. The queue must not be empty.
func (q *FIFO[T]) First() *T { return &q.ring[q.head] }

// At returns the item that has i before it.
func (q *FIFO[T]) At(i int) T { return q.ring[(q.head+i)&(len(q.ring)-1)] }

// Back returns the place of the newest item. The queue must not be empty.
func (q *FIFO[T]) Back() *T { return &q.ring[(q.head+q.n-1)&(len(q.ring)-1)] }

// Pop removes and returns the oldest item. The queue must not be empty.
func (q *FIFO[T]) Pop() T {
	var zero T
	v := q.ring[q.head]
	q.ring[q.head] = zero
	q.head = (q.head + 1) & (len(q.ring) - 1)
	q.n--
	if len(q.ring) > smallRing && q.n <= len(q.ring)/8 {
		q.resize(len(q.ring) / 4)
	}
	return v
}

func (q *FIFO[T]) resize(size int) {
	ring := make([]T, size)
	copied := copy(ring[:q.n], q.ring[q.head:])
	copy(ring[copied:q.n], q.ring)
	q.ring, q.head = ring, 0
}

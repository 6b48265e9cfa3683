package keyed

// fifo is a queue that holds no memory for what has left it, as a slice would.
// The zero value is empty.
type fifo[T any] struct {
	head, tail *link[T]
}

type link[T any] struct {
	value T
	next  *link[T]
}

func (q *fifo[T]) empty() bool { return q.head == nil }

func (q *fifo[T]) push(v T) {
	l := &link[T]{value: v}
	if q.empty() {
		q.head = l
	} else {
		q.tail.next = l
	}
	q.tail = l
}

func (q *fifo[T]) pop() T {
	l := q.head
	if q.head = l.next; q.empty() {
		q.tail = nil
	}
	return l.value
}

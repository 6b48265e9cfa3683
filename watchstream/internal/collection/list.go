// Package collection holds the containers that a Watcher keeps its watches in.
// Unlike Go's maps and slices, each of them gives its memory back as it empties.
// The zero value of each is ready to use, and none is safe for concurrent use.
package collection

import "iter"

// Links is embedded in a T so that it can be on a [List], one list at a time.
type Links[T any] struct {
	prev, next *T
}

func (l *Links[T]) links() *Links[T] { return l }

// Linked reports whether the element is on a list.
func (l *Links[T]) Linked() bool { return l.next != nil }

// Node is a pointer to a struct that embeds [Links].
type Node[T any] interface {
	*T
	links() *Links[T]
}

// List is an intrusive list in insertion order. It never allocates.
type List[T any, P Node[T]] struct {
	// The elements form a ring, so the last one is head's prev.
	head P
}

// Empty reports whether the list has no element.
func (l *List[T, P]) Empty() bool { return l.head == nil }

// Front returns the oldest element, or nil.
func (l *List[T, P]) Front() P { return l.head }

// After returns the element behind n, which must be on this list, or nil if n is the last.
func (l *List[T, P]) After(n P) P {
	if next := P(n.links().next); next != l.head {
		return next
	}
	return nil
}

// Push appends n, which must be on no list.
func (l *List[T, P]) Push(n P) {
	if l.head == nil {
		*n.links() = Links[T]{prev: n, next: n}
		l.head = n
		return
	}
	last := P(l.head.links().prev)
	*n.links() = Links[T]{prev: last, next: l.head}
	last.links().next = n
	l.head.links().prev = n
}

// Remove takes out n, which must be on this list.
func (l *List[T, P]) Remove(n P) {
	prev, next := P(n.links().prev), P(n.links().next)
	prev.links().next = next
	next.links().prev = prev
	*n.links() = Links[T]{}
	switch {
	case next == n:
		l.head = nil
	case l.head == n:
		l.head = next
	}
}

// Rotate moves the oldest element to the back and returns it, or nil.
func (l *List[T, P]) Rotate() P {
	n := l.head
	if n != nil {
		l.head = n.links().next
	}
	return n
}

// All yields the elements that are on the list when the loop starts. The loop
// body may remove the element that it was given, and no other.
func (l *List[T, P]) All() iter.Seq[P] {
	return func(yield func(P) bool) {
		if l.head == nil {
			return
		}
		last := P(l.head.links().prev)
		for n := l.head; ; {
			next := P(n.links().next)
			if !yield(n) || n == last {
				return
			}
			n = next
		}
	}
}

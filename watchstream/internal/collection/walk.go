package collection

import "iter"

// WalkList is a [List] that may change in any way during a loop over it.
type WalkList[T any, P Node[T]] struct {
	List[T, P]
	walks Walks[T, P]
}

// Remove takes out n, which must be on this list.
func (l *WalkList[T, P]) Remove(n P) { l.walks.Remove(&l.List, n) }

// All yields the elements that are on the list when the loop starts, and still are when
// their turn comes.
func (l *WalkList[T, P]) All() iter.Seq[P] { return l.walks.All(&l.List) }

// Walks keeps track of the loops that are running over some lists, so that those lists may
// change meanwhile. Many lists can share one, which saves each a word over a [WalkList].
// Elements must be taken off those lists only through [Walks.Remove].
type Walks[T any, P Node[T]] struct{ first *walk[T] }

// walk is what one loop has left: the elements from next to last, or none if next is nil.
type walk[T any] struct {
	next, last *T
	other      *walk[T]
}

// Remove takes out n, which must be on l.
func (ws *Walks[T, P]) Remove(l *List[T, P], n P) {
	for w := ws.first; w != nil; w = w.other {
		if w.next == n {
			w.step(n.links().next)
		} else if w.last == n {
			w.last = n.links().prev
		}
	}
	l.Remove(n)
}

func (w *walk[T]) step(to *T) {
	if w.next == w.last {
		to = nil
	}
	w.next = to
}

// All yields the elements that are on l when the loop starts, and still are when their
// turn comes.
func (ws *Walks[T, P]) All(l *List[T, P]) iter.Seq[P] {
	return func(yield func(P) bool) {
		if l.head == nil {
			return
		}
		last := l.head.links().prev
		if last == l.head { // the usual case, which needs no record
			yield(l.head)
			return
		}
		w := &walk[T]{next: l.head, last: last, other: ws.first}
		ws.first = w
		defer ws.forget(w)
		for n := P(w.next); n != nil; n = w.next {
			if w.step(n.links().next); !yield(n) {
				return
			}
		}
	}
}

func (ws *Walks[T, P]) forget(w *walk[T]) {
	at := &ws.first
	for *at != w {
		at = &(*at).other
	}
	*at = w.other
}

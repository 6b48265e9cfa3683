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

// Walk begins a loop like that of All, which the caller takes one element at a time. It must be taken
// to its end.
func (l *WalkList[T, P]) Walk() *Walk[T, P] { return l.walks.begin(&l.List) }

// Walks keeps track of the loops that are running over some lists, so that those lists may
// change meanwhile. Many lists can share one, which saves each a word over a [WalkList].
// Elements must be taken off those lists only through [Walks.Remove].
type Walks[T any, P Node[T]] struct{ first *Walk[T, P] }

// Walk is what one loop has left: the elements from next to last, or none if next is nil.
type Walk[T any, P Node[T]] struct {
	walks      *Walks[T, P]
	next, last *T
	other      *Walk[T, P]
}

func (ws *Walks[T, P]) begin(l *List[T, P]) *Walk[T, P] {
	w := &Walk[T, P]{walks: ws, other: ws.first}
	if l.head != nil {
		w.next, w.last = l.head, l.head.links().prev
	}
	ws.first = w
	return w
}

// Next returns the next element, or nil at the end. After that it must not be called again.
func (w *Walk[T, P]) Next() P {
	n := P(w.next)
	if n == nil {
		w.walks.forget(w)
		return nil
	}
	w.step(n.links().next)
	return n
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

func (w *Walk[T, P]) step(to *T) {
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
		if l.head.links().prev == l.head { // the usual case, which needs no record
			yield(l.head)
			return
		}
		w := ws.begin(l)
		for n := w.Next(); n != nil; n = w.Next() {
			if !yield(n) {
				ws.forget(w)
				return
			}
		}
	}
}

func (ws *Walks[T, P]) forget(w *Walk[T, P]) {
	at := &ws.first
	for *at != w {
		at = &(*at).other
	}
	*at = w.other
}

package engine

import (
	"cmp"
	"strings"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// index finds the feeds whose range holds a key. That takes time in proportion to the logarithm of the
// number of feeds, plus the number of matches. It is a treap ordered by spec, and no two of its specs
// are equal.
type index struct{ root *node }

type node struct {
	feed        *feed
	left, right *node
	// farthest is the spec in this subtree whose range reaches farthest.
	farthest *wire.Spec
	priority uint32
}

func compareSpecs(a, b *wire.Spec) int {
	if c := strings.Compare(a.Start(), b.Start()); c != 0 {
		return c
	}
	return cmp.Or(strings.Compare(a.End, b.End), strings.Compare(a.Key, b.Key), options(a)-options(b))
}

func options(s *wire.Spec) (bits int) {
	for i, set := range [...]bool{s.PrevKV, s.Fragment, s.ProgressNotify, s.FilterPut, s.FilterDelete} {
		if set {
			bits |= 1 << i
		}
	}
	return bits
}

// get returns the feed with that very spec, or nil.
func (x *index) get(spec *wire.Spec) *feed {
	for n := x.root; n != nil; {
		switch c := compareSpecs(spec, &n.feed.spec); {
		case c == 0:
			return n.feed
		case c < 0:
			n = n.left
		default:
			n = n.right
		}
	}
	return nil
}

// after returns the feed with the next spec, which for nil is the first. It returns nil after the last.
func (x *index) after(spec *wire.Spec) (next *feed) {
	for n := x.root; n != nil; {
		if spec == nil || compareSpecs(spec, &n.feed.spec) < 0 {
			next, n = n.feed, n.left
		} else {
			n = n.right
		}
	}
	return next
}

func (x *index) add(f *feed) {
	x.root = x.root.with(&node{feed: f, farthest: &f.spec, priority: uint32(hash(f.spec))})
}

func (x *index) remove(f *feed) { x.root = x.root.without(f) }

// with returns the subtree n with leaf added.
func (n *node) with(leaf *node) *node {
	if n == nil {
		return leaf
	}
	top := n
	if compareSpecs(&leaf.feed.spec, &n.feed.spec) < 0 {
		if n.left = n.left.with(leaf); n.left.priority > n.priority {
			top, n.left, n.left.right = n.left, n.left.right, n
		}
	} else if n.right = n.right.with(leaf); n.right.priority > n.priority {
		top, n.right, n.right.left = n.right, n.right.left, n
	}
	if top != n {
		n.measure()
		return top.measure()
	}
	if !n.farthest.ReachesAsFar(&leaf.feed.spec) {
		n.farthest = &leaf.feed.spec
	}
	return n
}

func (n *node) without(f *feed) *node {
	switch {
	case n == nil:
		return nil
	case n.feed == f:
		return joined(n.left, n.right)
	case compareSpecs(&f.spec, &n.feed.spec) < 0:
		n.left = n.left.without(f)
	default:
		n.right = n.right.without(f)
	}
	if n.farthest == &f.spec {
		n.measure()
	}
	return n
}

func joined(left, right *node) *node {
	switch {
	case left == nil || right == nil:
		return cmp.Or(left, right)
	case left.priority > right.priority:
		left.right = joined(left.right, right)
		return left.measure()
	default:
		right.left = joined(left, right.left)
		return right.measure()
	}
}

// measure sets n.farthest.
func (n *node) measure() *node {
	n.farthest = &n.feed.spec
	for _, child := range [...]*node{n.left, n.right} {
		if child != nil && !n.farthest.ReachesAsFar(child.farthest) {
			n.farthest = child.farthest
		}
	}
	return n
}

// holding calls found with each feed whose range holds key, in order.
func (n *node) holding(key string, found func(*feed)) {
	for ; n != nil && n.farthest.Reaches(key); n = n.right {
		n.left.holding(key, found)
		if n.feed.spec.Start() > key {
			return
		}
		if n.feed.spec.Reaches(key) {
			found(n.feed)
		}
	}
}

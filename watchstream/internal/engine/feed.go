package engine

import (
	"iter"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// feed is a range and the subscribers that want it.
type feed struct {
	spec        wire.Spec
	subscribers collection.List[Subscriber, *Subscriber]
	// sources are on different streams. The older comes first, and the second is nil if the first is.
	sources [2]*source
	// cursor is the revision up to which every event has been posted to the outbox. A new source
	// starts there.
	cursor int64
	// outbox is nil unless there is news that some subscriber has yet to be told.
	outbox *outbox
	// prefix is set on the feed of a shared prefix, and on each of its parts.
	prefix *sharedPrefix

	size      int32 // the number of its subscribers, or of those of its parts
	state     feedState
	placement placement
	// era is that of the timeline which its cursor belongs to.
	era uint16
	// opened is set once a server has permitted it.
	opened bool
	// joinable is set while it is in Engine.unsent.
	joinable bool
	// noSecondSource is set if a second source has failed, and no other is to be tried until a stream's review.
	noSecondSource bool
	// hasSlot is set on a refill until its first batch: see maxRefills.
	hasSlot bool
	// largeEvents is set on a paused feed whose refill is worth asking for in fragments.
	largeEvents bool
	// restarts counts how often in a row it was restarted near the present: see [Stream.maySkip].
	restarts uint8
}

// feedState says where a feed's events come from. Only an active feed has sources.
type feedState uint8

const (
	active  feedState = iota
	paused            // it holds one subscriber, whose sink has refused a batch
	part              // it takes its events from the feed of a shared prefix
	merging           // another feed is adopting its subscribers
	ending            // its subscribers are being ended. It is active again if some are not.
	gone              // it has no subscriber left
)

// placement is what is known of where a feed belongs. It decides how its next source is created.
type placement uint8

const (
	// A fresh feed has had no answer yet. It may join another, or wait for a probe to show how far
	// behind it is.
	fresh placement = iota
	// A measured feed has had that answer, and could not join. It gets its own watcher, on the stream that its cursor suits.
	measured
	// A refill continues after a pause, on the catch-up stream.
	refill
	// A current feed has been on the live stream or has caught up, and belongs there from now on.
	current
)

// told returns the revision up to which all subscribers of f have been given every event.
func (f *feed) told() int64 {
	switch {
	case f.outbox != nil:
		return f.outbox.told
	case f.state == part:
		return max(f.cursor, f.prefix.feed.told())
	default:
		return f.cursor
	}
}

// supplier returns the feed whose sources bring the events of f: that of its shared prefix, or f itself.
func (f *feed) supplier() *feed {
	if f.state == part {
		return f.prefix.feed
	}
	return f
}

// allSources yields the sources that f has when the loop starts.
func (f *feed) allSources() iter.Seq[*source] {
	return func(yield func(*source) bool) {
		for _, src := range f.sources {
			if src == nil || !yield(src) {
				return
			}
		}
	}
}

// onServer reports whether a server has, or is about to have, a watcher for f.
func (f *feed) onServer() bool {
	for src := range f.allSources() {
		if src.stream.role != closed && (src.state == creating || src.state == watching) {
			return true
		}
	}
	return false
}

func (f *feed) attach(sub *Subscriber) {
	f.subscribers.Push(sub)
	sub.feed = f
	f.grow(+1)
}

func (f *feed) grow(n int32) {
	f.size += n
	if f.state == part {
		f.prefix.feed.grow(n)
	}
	for src := range f.allSources() {
		src.stream.watches += int(n)
	}
}

// move takes sub to another feed, or to none if that is nil.
func (e *Engine) move(sub *Subscriber, to *feed) {
	f := sub.feed
	sub.cursor, sub.feed = sub.position(), nil
	if o := f.outbox; o != nil && o.next == sub {
		o.next = f.subscribers.After(sub)
	}
	f.subscribers.Remove(sub)
	f.grow(-1)
	if to != nil {
		to.attach(sub)
	}
	e.removeIfUnused(f)
}

// unused reports whether f has no subscriber, and no news that could bring it one.
func (f *feed) unused() bool {
	return f.outbox == nil && f.subscribers.Empty() && (!f.isPrefix() || !f.prefix.hasParts())
}

func (e *Engine) removeIfUnused(f *feed) {
	if !f.unused() {
		return
	}
	e.dropSources(f)
	e.forgetUnsent(f)
	e.freeSlot(f)
	switch f.state {
	case paused:
		e.countPaused(-1)
	case part:
		whole := f.prefix.feed
		f.leavePrefix()
		e.removeIfUnused(whole)
	default:
	}
	f.state = gone
}

// end ends the subscribers of f whose position is at or below upTo. Any others then get a new source.
func (e *Engine) end(f *feed, why Ending, upTo int64) {
	e.dropSources(f)
	e.forgetUnsent(f)
	f.state = ending
	e.post(f, news{kind: ended, ending: &why, upTo: upTo})
}

package engine

import (
	"math"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// now is the cursor of a watch from the present, until the server says when that is.
const now = math.MinInt64

// Subscriber is the engine's record of one Watch call. The caller allocates it.
type Subscriber struct {
	collection.Links[Subscriber]
	sink Sink
	feed *feed // nil once it has ended
	// cursor filters events: none at or below it is delivered. Progress moves only the feed's cursor,
	// so to learn where the subscriber resumes, call position.
	cursor int64
	// progressCalls is the number of the last RequestProgress call that this subscriber is not owed a
	// notice for, because it has had one or began later.
	progressCalls uint64
	opened        bool
	// heir is set on the engine's own subscriber in a hand-over.
	heir bool
	// private is set if only [Engine.RequestProgressFor] is to give it progress.
	private bool
}

// Key returns the key that sub watches, or "" if it has ended.
func (sub *Subscriber) Key() string {
	if sub.feed == nil {
		return ""
	}
	return sub.feed.spec.Key
}

// position is the revision up to which sub has everything that it needs.
func (sub *Subscriber) position() int64 { return max(sub.cursor, sub.feed.carrier().cursor) }

// offer gives sub what it lacks of b, and reports false if its sink refuses that.
func (sub *Subscriber) offer(b *batch.Batch) bool {
	at := sub.position()
	if at >= b.Header.Revision {
		return true
	}
	if !sub.sink.Deliver(b, batch.FirstAfter(b.Events, at)) {
		return false
	}
	sub.cursor = b.Header.Revision
	return true
}

// Sink takes what the engine has for one subscriber.
type Sink interface {
	// Open says that the server has the watch. It is called once, before all else, unless End comes
	// first.
	Open(wire.Header)
	// Deliver offers b.Events[from:], which it may keep but not edit. If it reports
	// false, the subscriber is paused before them until [Engine.Resume].
	Deliver(b *batch.Batch, from int) bool
	// Full reports whether Deliver would report false.
	Full() bool
	// Progress offers a progress notice, and reports whether it was taken. The notice answers the
	// calls of [Engine.RequestProgress] up to the given number, which is 0 if it is a periodic one.
	Progress(h wire.Header, answers uint64) bool
	// End is the last call.
	End(Ending)
}

// Ending says why a subscriber ended.
type Ending struct {
	// Header has no revision, so that no caller resumes from it.
	Header wire.Header
	// Either Err or CompactRevision is set.
	Err             error
	CompactRevision int64
	// Reason is the server's own words, if it gave any.
	Reason string
	// RefusedAt is the server's revision when it refused or cancelled the watch, or 0.
	RefusedAt int64
	// Spec is what the subscriber watched.
	Spec *wire.Spec
}

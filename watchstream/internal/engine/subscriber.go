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
	// cursor is where it began, or the revision of the last response that it was given. Unseen progress
	// moves only the feed's cursor, so to learn where the subscriber would resume, call position.
	cursor int64
	// If owed is set, progressCall is the number of a RequestProgress call that it has had no notice
	// for. If not, it is owed none for any call up to that number.
	progressCall uint64
	owed         bool
	opened       bool
}

// Key returns the key that sub watches, or "" if it has ended.
func (sub *Subscriber) Key() string {
	if sub.feed == nil {
		return ""
	}
	return sub.feed.spec.Key
}

// position is the revision up to which sub has been given every event.
func (sub *Subscriber) position() int64 { return max(sub.cursor, sub.feed.told()) }

// Sink takes what the engine has for one subscriber.
type Sink interface {
	// Audience returns the one that the subscriber belongs to, or nil for the engine's own.
	Audience() *Audience
	// Open says that the server has the watch. It is called at most once, and only End can come before it.
	Open(wire.Header)
	// Deliver offers b.Events[from:], which it may keep but not edit. It returns how many of them it
	// took, which must be whole revisions. If that is not all, the subscriber is paused until [Engine.Resume].
	Deliver(b *batch.Batch, from int) (taken int)
	// Full reports whether Deliver would take nothing.
	Full() bool
	// Progress offers a progress notice, and reports whether it was taken. The notice answers the
	// calls of [Engine.RequestProgress] up to the number round, which is 0 if it is a periodic one.
	Progress(h wire.Header, round uint64) bool
	// Checkpoint says that the sink has been given every event up to the revision in h. It may ignore that.
	Checkpoint(h wire.Header)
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

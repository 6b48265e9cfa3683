package engine

import (
	"hash/maphash"
	"math"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A feed goes from unsent through creating to live, and from anywhere to gone. It
// never goes back: its subscribers move to another feed.
type feedState uint8

const (
	unsent   feedState = iota // on the control queue
	creating                  // on connection.inflight, where it stays if its subscribers leave
	live                      // on connection.live
	parked                    // on pauses.parked: it holds one paused subscriber and has no stream
	gone
)

// origin is why a feed was made. Only the first kind may be sent as a barrier.
type origin uint8

const (
	watched      origin = iota
	afterBarrier        // a barrier led nowhere
	refill              // it continues after a pause
	newRefill           // and has yet to deliver, so it counts against maxRefills
)

type feed struct {
	collection.Links[feed]
	spec        wire.Spec
	stream      *Stream
	subscribers collection.List[Subscriber, *Subscriber]

	id int64
	// from is the cursor that the feed was asked to start after, or now.
	from int64
	// cursor is now until the feed is live. Then every event above it is still to come.
	cursor int64
	// createdAt is the store's revision when the server made the watch.
	createdAt int64
	// progressBefore is how many progress requests were sent before the create.
	progressBefore uint64

	state  feedState
	origin origin
}

// Feeds are indexed by a hash, which is a fifth of the size of a spec. Whoever looks
// one up compares the spec, so a collision costs only a chance to share.
var seed = maphash.MakeSeed()

func hash(s wire.Spec) uint64 { return maphash.Comparable(seed, s) }

func unsentKey(spec wire.Spec, from int64) uint64 { return hash(spec) + uint64(from) }

// unsentFeed returns a feed that will start after from. Subscribers that ask for the
// same before the create is sent get the same feed, since theirs is the same request.
func (e *Engine) unsentFeed(spec wire.Spec, from int64) *feed {
	s := e.stream()
	var key uint64
	if e.config.Share {
		key = unsentKey(spec, from)
		if f := s.unsent.Get(key); f != nil && f.spec == spec && f.from == from {
			return f
		}
	}
	f := &feed{spec: spec, stream: s, from: from, cursor: now}
	if e.config.Share {
		s.unsent.Set(key, f)
	}
	s.queue.Create(f)
	return f
}

// dequeue takes an unsent feed off the control queue.
func (s *Stream) dequeue(f *feed) {
	s.queue.Remove(f)
	if s.engine.config.Share {
		s.unsent.Delete(unsentKey(f.spec, f.from))
	}
}

func (f *feed) attach(sub *Subscriber) {
	f.subscribers.Push(sub)
	sub.feed = f
	if f.stream != nil {
		f.stream.watches++
	}
}

// detach takes sub off its feed, and drops the feed with its last subscriber.
func (e *Engine) detach(sub *Subscriber) {
	f := sub.feed
	sub.cursor, sub.feed = sub.position(), nil
	f.subscribers.Remove(sub)
	if f.stream != nil {
		f.stream.watches--
	}
	if f.subscribers.Empty() {
		e.drop(f)
	}
}

func (e *Engine) move(sub *Subscriber, to *feed) {
	e.detach(sub)
	to.attach(sub)
}

func (e *Engine) drop(f *feed) {
	s := f.stream
	e.freeSlot(f)
	switch f.state {
	case unsent:
		s.dequeue(f)
	case creating:
		s.demote(f)
		return // the cancel waits for the answer, which brings the id
	case live:
		s.unlist(f)
		s.queue.Cancel(f.id)
	case parked:
		e.unpark(f)
	case gone:
	}
	f.state = gone
}

// unlist makes a live feed gone, and sends nothing. Its id stays known until the
// server says that it is free.
func (s *Stream) unlist(f *feed) {
	s.demote(f)
	s.disinherit(f)
	s.conn.live.Remove(f)
	delete(s.conn.fragments, f.id)
	s.engine.config.Counters.Feeds--
	f.state = gone
}

// requeue moves the subscribers of f, which is not unsent, to one new feed that
// starts where the last of them needs it. It returns that feed, if any.
func (e *Engine) requeue(f *feed) *feed {
	from := int64(math.MaxInt64)
	for sub := range f.subscribers.All() {
		if sub.opened && sub.position() == now {
			e.end(sub, Ending{Err: errNoCursor})
		} else {
			from = min(from, sub.position())
		}
	}
	if f.subscribers.Empty() {
		return nil
	}
	next := e.unsentFeed(f.spec, from)
	if f.origin == newRefill {
		e.takeSlot(next)
	} else if f.catchingUp() {
		next.origin = max(next.origin, refill)
	}
	for sub := range f.subscribers.All() {
		e.move(sub, next)
	}
	return next
}

package engine

import (
	"hash/maphash"
	"math"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// feedState says which list a feed is on. A feed goes from unsent through creating to live, and from
// any state to gone. If it still has subscribers then, it is queued to begin again.
type feedState uint8

const (
	gone     feedState = iota
	unsent             // on the control queue
	creating           // on connection.inflight, where it stays if its subscribers leave
	live               // on connection.live
	riding             // on the deck of a host, and has no stream of its own
	parked             // on pauses.parked: it holds one paused subscriber and has no stream
)

// origin is why a feed is being created, which decides where and how.
type origin uint8

const (
	watched   origin = iota // a Watch call asked for it
	forPrefix               // the engine keeps it for a shared prefix
	measured                // as watched, but the server has since shown how far behind it is
	displaced               // it was live, and must begin again on whichever stream suits it
	resumed                 // it was on the live stream when that broke, and stays there
	refill                  // it continues after a pause
	newRefill               // a refill that has yet to deliver, and so counts against maxRefills
)

// never is createdAt for a feed that the server has yet to make.
const never = math.MaxInt64

type feed struct {
	collection.Links[feed]
	spec        wire.Spec
	stream      *Stream
	subscribers collection.WalkList[Subscriber, *Subscriber]
	// deck is its host's if it is a rider, its own if it has riders, and otherwise nil.
	deck *deck

	id int64
	// from is the cursor that the feed was asked to start after, or now.
	from int64
	// cursor equals from until the feed is live. After that, every event up to it has been delivered,
	// and every later one is still to come.
	cursor int64
	// createdAt is the store's revision when the server made the watch.
	createdAt int64
	// progressBefore is how many progress requests were sent before the create.
	progressBefore uint64

	size   int32 // the number of its subscribers and of its riders' subscribers
	state  feedState
	origin origin
	sweep  sweepState
	// fragments is set on a refill of events that are large enough to be worth them.
	fragments bool
	// restarts counts how often in a row it was restarted near the present for fear of a skip: see
	// proxyMaySkip.
	restarts uint8
}

type feedList = collection.WalkList[feed, *feed]

// Feeds are indexed by a hash of their spec, which takes a fifth of the memory. Every lookup compares
// the spec too, so a collision only loses a chance to share.
var seed = maphash.MakeSeed()

func hash(s wire.Spec) uint64 { return maphash.Comparable(seed, s) }

func (f *feed) unsentKey() uint64 { return hash(f.spec) + uint64(f.from) }

// feedFor returns a feed that will start after from. Subscribers that ask for the same thing before
// its create is sent get the same feed, since they would send the same request.
func (e *Engine) feedFor(spec wire.Spec, from int64) *feed {
	wish := feed{spec: spec, from: from, cursor: from, createdAt: never}
	s := e.home(&wish)
	if twin := s.unsentTwin(&wish); twin != nil {
		return twin
	}
	f := new(feed)
	*f = wish
	s.enqueue(f)
	return f
}

func (s *Stream) unsentTwin(f *feed) *feed {
	if s.engine.config.Share {
		if twin := s.unsent.Get(f.unsentKey()); twin != nil && twin.spec == f.spec && twin.from == f.from {
			return twin
		}
	}
	return nil
}

// enqueue puts f, which is on no list, on the stream's control queue.
func (s *Stream) enqueue(f *feed) {
	if f.stream != nil {
		f.stream.watches -= int(f.size)
	}
	s.watches += int(f.size)
	f.stream, f.state, s.idleVisits = s, unsent, 0
	if s.engine.config.Share && f.sweep != sweeping {
		s.unsent.Set(f.unsentKey(), f)
	}
	s.queue.Create(f)
}

// dequeue undoes enqueue.
func (s *Stream) dequeue(f *feed) {
	s.queue.Remove(f)
	f.state = gone
	if s.engine.config.Share {
		if key := f.unsentKey(); s.unsent.Get(key) == f {
			s.unsent.Delete(key)
		}
	}
}

func (f *feed) attach(sub *Subscriber) {
	f.subscribers.Push(sub)
	sub.feed = f
	f.grow(+1)
}

func (f *feed) grow(n int32) {
	f.size += n
	if f.state == riding {
		f.deck.host.grow(n)
	}
	if f.stream != nil {
		f.stream.watches += int(n)
	}
}

// move takes sub to another feed, or to none if that is nil. A feed is dropped with its
// last subscriber.
func (e *Engine) move(sub *Subscriber, to *feed) {
	f := sub.feed
	sub.cursor, sub.feed = sub.position(), nil
	f.subscribers.Remove(sub)
	f.grow(-1)
	if to != nil {
		to.attach(sub)
	}
	host := f.carrier()
	if f.size == 0 {
		e.drop(f)
	} else if f.subscribers.Empty() {
		f.stream.disinherit(f)
		f.stream.conn.progress.need = due // if it is a second feed of its prefix, its riders are to leave
	}
	if host != f && host.size == 0 {
		e.drop(host)
	}
}

func (e *Engine) drop(f *feed) {
	s := f.stream
	e.freeSlot(f)
	switch f.state {
	case unsent:
		s.dequeue(f)
	case creating:
		s.demote(f) // the cancel waits for the answer, which brings the id
	case live:
		s.cancel(f)
	case riding:
		f.alight()
	case parked:
		e.unpark(f)
	case gone:
	}
}

// cancel ends a live feed on the server. Its id stays known until the server says that it is free.
func (s *Stream) cancel(f *feed) {
	s.unlist(f)
	s.queue.Cancel(f.id)
	if f.size > 0 { // it will begin again under another id
		left := &feed{spec: f.spec, id: f.id, sweep: f.sweep}
		if f.origin == newRefill {
			left.sweep = needsSweep
		}
		s.conn.byID.Set(f.id, left)
	}
}

// unlist makes a live feed gone, and sends nothing.
func (s *Stream) unlist(f *feed) {
	s.demote(f)
	s.conn.live.Remove(f)
	delete(s.conn.fragments, f.id)
	s.conn.feeds--
	s.engine.config.Counters.Feeds--
	f.state = gone
	s.disinherit(f)
}

// requeue has f, which is gone, begin again at the lowest cursor of its subscribers. They stay
// attached to it, so this takes no longer for a million of them than for a few.
func (e *Engine) requeue(f *feed, why origin) {
	switch {
	case f.size == 0:
	case f.stream != nil && f.stream.failure != nil:
		f.stream.abandon(f)
	case f.cursor == now && !f.hasRiders() && f.subscribers.Front().opened:
		e.endAll(f, Ending{Err: errNoCursor})
	default:
		if f.origin == refill && !f.catchingUp() {
			f.origin = watched
		}
		f.origin = max(f.origin, why)
		e.restart(f)
	}
}

func (e *Engine) restart(f *feed) {
	if int(f.size) <= e.config.Slice { // few enough to check, and they may all be ahead of the feed's cursor
		lowest := int64(math.MaxInt64)
		for sub := range f.everyone() {
			lowest = min(lowest, sub.position())
		}
		f.cursor = lowest
	}
	f.from, f.createdAt, f.sweep = f.cursor, never, noSweep
	s := e.home(f)
	twin := s.unsentTwin(f)
	if twin == nil || f.size > 1 || f.hasRiders() || (twin.origin >= refill) != (f.origin >= refill) {
		s.enqueue(f)
		return
	}
	twin.origin = max(twin.origin, min(f.origin, refill))
	e.move(f.subscribers.Front(), twin)
}

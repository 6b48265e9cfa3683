// Package engine is the state machine behind a Watcher. It has no goroutines, I/O
// or clock: calls and responses go in, and requests and deliveries come out.
//
// These words are used throughout:
//
// A [Subscriber] is one Watch call, and its [Sink] takes its responses. A feed is a set of subscribers
// that ask for the same thing, which makes them twins. A feed is one watch on the server, unless it is
// a rider: one that takes its events from the feed of a shared prefix, its host. A [Stream] is the
// feeds that share a gRPC stream.
//
// A cursor is the last revision that a subscriber or a feed has no further need of. Opening, sharing,
// pausing and resuming are all the same step: attach a subscriber to a feed at a cursor.
//
// A probe is a create request that every server refuses. It shows that the stream works, and the
// store's revision. A visit is a call of [Stream.Probe] or [Stream.Refresh], about every 5 s. Counting
// visits is how the engine measures long times.
//
// All engines that share a [Config] must be called under one mutex. They call their [Host], [Driver]
// and [Sink] under it too, so those must neither block nor call back. A pass, which is a loop over
// many feeds or subscribers, releases the mutex from time to time: see Config.Rest.
package engine

import (
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Config is shared by all engines of a Watcher.
type Config struct {
	// Share lets identical watches use one feed.
	Share bool
	// SharedPrefixes are ranges, widest first. While any watch lies inside one, the engine keeps a feed
	// for the whole of it. PrefixDenied is called with each that the user turns out not to be allowed
	// to read.
	SharedPrefixes []wire.Spec
	PrefixDenied   func(prefix string)
	// HasPassword says that every new stream logs in afresh, so that a refused
	// token is always worth another stream.
	HasPassword bool
	// Checkpoints has each [Stream.Refresh] end with a notice to the subscribers that asked for periodic progress.
	Checkpoints bool

	// MaxEventSize is the size above which an event ends its watch, or 0 for no limit.
	MaxEventSize int
	// Rest releases the mutex for a moment. A pass calls it each time it has dealt with Slice
	// subscribers or feeds.
	Slice int
	Rest  func()

	Counters Counters
	steps    int // since the mutex was last taken
}

// Counters is what the engines have done, and what they hold now.
type Counters struct {
	control.Counters
	Watches, Paused, Feeds, Streams int
	Pauses                          uint64
}

// Host runs an engine's streams.
type Host interface {
	// Start begins to connect a new stream.
	Start(*Stream) Driver
	// Idle says that the engine has no subscriber and no stream left.
	Idle()
}

// Engine serves the watches that have the same outgoing gRPC metadata.
type Engine struct {
	config  *Config
	host    Host
	watches int

	// live and catchUp take all new feeds, and are nil until they are needed. The other
	// streams are retired: they keep their feeds until those are handed over.
	live, catchUp *Stream
	streams       []*Stream
	// dialect is that of the latest connection.
	dialect wire.Dialect
	// tokenRefusals counts the streams retired since a create last succeeded.
	tokenRefusals int

	pauses pauses
	// history is the cluster, and the highest revision seen of it, that the cursors refer to.
	history health.History
	// readableKey is the key of a watch that the server permitted.
	readableKey string

	// progressCalls counts calls of RequestProgress.
	progressCalls uint64
	// untrustedProgress is the highest revision passed on from a server whose progress may overtake
	// events. Such progress moves no cursor, but later notices must not go below it.
	untrustedProgress int64
}

// New returns an engine without subscribers.
func New(config *Config, host Host) *Engine {
	return &Engine{config: config, host: host}
}

// Subscribe starts sub from the given revision, or from the present if that is 0. Its responses go to
// sink until it ends or is cancelled.
func (e *Engine) Subscribe(sub *Subscriber, sink Sink, spec wire.Spec, revision int64) {
	*sub = Subscriber{sink: sink, cursor: now, progressCalls: e.progressCalls}
	if revision != 0 {
		// A negative revision is left for the server to refuse, because some callers identify the server
		// by how it does.
		sub.cursor = max(revision, -1) - 1
	}
	e.count(+1)
	e.feedFor(spec, sub.cursor).attach(sub)
	e.flush()
}

// Cancel removes sub, and does not tell its sink. It does nothing if sub has ended.
func (e *Engine) Cancel(sub *Subscriber) {
	f := sub.feed
	if f == nil {
		return
	}
	onServer := f.state == creating || f.state == live
	if carrier := f.carrier(); carrier.size == 1 {
		carrier.sweep = noSweep // the stock client would send this cancel too, so it needs no sweep
	}
	e.move(sub, nil)
	e.count(-1)
	if !onServer || f.size > 0 {
		e.config.Counters.CancelsCoalesced++
	}
	e.flush()
}

func (e *Engine) count(watches int) {
	e.watches += watches
	e.config.Counters.Watches += watches
}

func (e *Engine) end(sub *Subscriber, ending Ending) {
	ending.Spec = &sub.feed.spec
	e.move(sub, nil)
	if !sub.heir {
		e.count(-1)
	}
	sub.sink.End(ending)
}

func (e *Engine) endAll(f *feed, ending Ending) {
	e.unload(f)
	for f.size > 0 {
		e.end(f.subscribers.Front(), ending)
		e.pace()
	}
}

// flush is the last step of every exported method. It resumes paused feeds, wakes senders that have
// work, and stops streams that have none.
func (e *Engine) flush() {
	e.config.steps = 0
	e.admitRefills(false)
	for i := len(e.streams) - 1; i >= 0; i-- { // a stream that stops takes itself out
		e.streams[i].flush()
	}
	if e.watches == 0 {
		e.host.Idle()
	}
}

// forget removes a stream that has stopped.
func (e *Engine) forget(s *Stream) {
	e.retire(s)
	e.streams = slices.DeleteFunc(e.streams, func(other *Stream) bool { return other == s })
	e.config.Counters.Streams--
}

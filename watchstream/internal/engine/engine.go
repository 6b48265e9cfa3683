// Package engine is the state machine behind a Watcher. It has no goroutines, I/O
// or clock: calls and responses go in, and requests and deliveries come out.
//
// A [Subscriber] is one Watch call. A feed is one watch on the server. Opening,
// sharing, pausing and resuming are all the same step: attach a subscriber to a
// feed at a cursor, the last revision that it has no further need of.
//
// All engines that share a [Config] must be called under one mutex. They call their
// [Host], [Driver] and [Sink] under it too, so those must neither block nor call back.
// No pass holds it for long: see Config.Rest.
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
	// SharedPrefixes are ranges for which the engine keeps a feed of its own while any watch lies
	// inside, widest first. PrefixDenied is told of each that the user turns out not to be permitted.
	SharedPrefixes []wire.Spec
	PrefixDenied   func(prefix string)
	// HasPassword says that every new stream logs in afresh, so that a refused
	// token is always worth another stream.
	HasPassword bool
	// Checkpoints has each [Stream.Refresh] end with a notice to the subscribers that asked for periodic progress.
	Checkpoints bool

	// MaxEventSize is the size above which an event ends its watch, or 0 for no limit.
	MaxEventSize int
	// Rest lets go of the mutex for a moment. A pass calls it after every Slice of watches or feeds.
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
	// history is what the cursors refer to.
	history health.History
	// readableKey is the key of a watch that the server permitted.
	readableKey string

	// progressCalls counts calls of RequestProgress.
	progressCalls uint64
	// untrustedProgress is the highest progress passed on that moved no cursor.
	untrustedProgress int64
}

// New returns an engine without subscribers.
func New(config *Config, host Host) *Engine {
	return &Engine{config: config, host: host}
}

// Subscribe starts sub from the given revision, or from the present if that is 0.
// From here on sink hears of it, until it ends or is cancelled.
func (e *Engine) Subscribe(sub *Subscriber, sink Sink, spec wire.Spec, revision int64) {
	*sub = Subscriber{sink: sink, cursor: now, progressCalls: e.progressCalls}
	if revision != 0 {
		// A negative one is for the server to refuse: callers tell servers apart by how it does.
		sub.cursor = max(revision, -1) - 1
	}
	e.count(+1)
	e.feedFor(spec, sub.cursor).attach(sub)
	e.flush()
}

// Cancel removes sub without a word to its sink. It does nothing if sub has ended.
func (e *Engine) Cancel(sub *Subscriber) {
	f := sub.feed
	if f == nil {
		return
	}
	onServer := f.state == creating || f.state == live
	if carrier := f.carrier(); carrier.size == 1 {
		carrier.sweep = noSweep // this cancel is one that the stock client sends too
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

// flush ends every public method, and acts on what that left behind.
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

// forget is the engine's half of stopping s.
func (e *Engine) forget(s *Stream) {
	e.retire(s)
	e.streams = slices.DeleteFunc(e.streams, func(other *Stream) bool { return other == s })
	e.config.Counters.Streams--
}

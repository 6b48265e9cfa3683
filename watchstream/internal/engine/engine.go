package engine

import (
	"slices"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Config is shared by all engines of a Watcher.
type Config struct {
	// Share lets identical watches use one feed.
	Share bool
	// SharedPrefixes are ranges, widest first. The watches inside one are served from a feed for the
	// whole of it. PrefixDenied is called with each that the user turns out not to be allowed to read.
	SharedPrefixes []wire.Spec
	PrefixDenied   func(prefix string)
	// Standby gives every feed a second source, on another member.
	Standby bool
	// HasPassword says that a new stream can log in afresh, so that a refused token is always worth
	// another stream.
	HasPassword bool
	// MaxEventSize is the size above which an event ends its watch, or 0 for no limit.
	MaxEventSize int

	// ProbePeriod is the time between two probes of a stream, and RefreshPeriod that between two
	// refreshes of its cursors. Zero turns either off.
	ProbePeriod, RefreshPeriod time.Duration
	// Checkpoints has each refresh end with a notice to the subscribers that asked for periodic progress.
	Checkpoints bool

	Jobs     Jobs
	Counters Counters
}

// Counters is what the engines have done, and what they hold now.
type Counters struct {
	control.Counters
	// Watchers counts the sources that a server has.
	Watches, Paused, Watchers, Streams int
	// Delivered counts an event once for each sink that took it.
	Pauses, Delivered uint64
}

// Host runs an engine's streams.
type Host interface {
	// Start begins to connect a new stream. If apartFrom is not nil, it must be on another member than
	// the stream of that driver.
	Start(s *Stream, apartFrom Driver) Driver
	// Idle says that the engine has no subscriber and no stream left, and is not to be used again.
	Idle()
}

// Engine serves the watches that have the same outgoing gRPC metadata.
type Engine struct {
	config  *Config
	host    Host
	watches int

	// streams has those that are not closed, oldest first.
	streams []*Stream
	// server is that of the stream that connected last.
	server wire.Capabilities
	// failed is set from when a stream fails for good until another connects.
	failed bool
	// tokenRefusals counts the streams whose token was refused since a create last succeeded.
	tokenRefusals int
	// standbyWait is how long it is until a standby that has failed is tried again.
	standbyWait time.Duration

	// unsent has the feeds for which nothing has been sent, by unsentKey.
	unsent collection.Table[uint64, *feed]
	pauses pauses

	timeline timeline
	// readableKey is the key of a watch that the server permitted.
	readableKey string

	// callers is the audience of the subscribers that name none. progressCalls counts the calls of
	// RequestProgress for all audiences.
	callers       Audience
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
	e.SubscribeWith(sub, sink, spec, revision, revision)
}

// SubscribeWith is Subscribe for one of several twins that start together, so that one watcher fetches the
// history of all. earliest is the lowest of their revisions, and must be positive unless it is revision.
func (e *Engine) SubscribeWith(sub *Subscriber, sink Sink, spec wire.Spec, revision, earliest int64) {
	*sub = Subscriber{sink: sink, cursor: cursorBefore(revision), progressCall: e.progressCalls}
	e.count(+1)
	wanted := feed{spec: spec, cursor: cursorBefore(earliest), era: e.timeline.era}
	if twin := e.unsentTwin(&wanted); twin != nil {
		twin.attach(sub)
	} else {
		f := new(wanted)
		f.attach(sub)
		e.begin(f)
	}
	e.finishCall()
}

// cursorBefore leaves a negative revision for the server to refuse, because some callers identify the
// server by how it does.
func cursorBefore(revision int64) int64 {
	if revision == 0 {
		return now
	}
	return max(revision, -1) - 1
}

// Cancel removes sub, and does not tell its sink. It does nothing if sub has ended.
func (e *Engine) Cancel(sub *Subscriber) {
	f := sub.feed
	if f == nil {
		return
	}
	if f.size > 1 || !f.onServer() {
		e.config.Counters.CancelsCoalesced++
	}
	if supplier := f.supplier(); supplier.size == 1 {
		for src := range supplier.allSources() {
			src.needsSweep = false // the stock client would send this cancel too, and no more
		}
	}
	e.move(sub, nil)
	e.count(-1)
	e.finishCall()
}

func (e *Engine) count(watches int) {
	e.watches += watches
	e.config.Counters.Watches += watches
}

// finishCall is the last step of every exported method.
func (e *Engine) finishCall() {
	e.tidy()
	e.config.Jobs.runNew()
}

// tidy acts on what the last step has changed. It resumes paused feeds, closes the streams that have
// no use, wakes the senders that have work, and opens a standby if one is missing.
func (e *Engine) tidy() {
	e.admitRefills()
	for i := len(e.streams) - 1; i >= 0; i-- {
		if i < len(e.streams) { // a stream that closes takes itself out, and maybe its standby
			e.streams[i].tidy()
		}
	}
	if e.watches == 0 {
		e.host.Idle()
		return
	}
	e.startStandby()
	// Without a stream, a rollback would go unnoticed while every watch is paused.
	if e.pauses.count > 0 && len(e.streams) == 0 && !e.failed {
		e.start(live, nil)
	}
}

// streamIn returns the oldest stream that has the role, or nil.
func (e *Engine) streamIn(r role) *Stream {
	if i := slices.IndexFunc(e.streams, func(s *Stream) bool { return s.role == r }); i >= 0 {
		return e.streams[i]
	}
	return nil
}

package engine

import (
	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/control"
)

// source is one watcher on etcd, from when it is queued until the server has freed its id.
type source struct {
	collection.Links[source]       // on its stream's control queue while unsent, and then on Stream.sent
	feed                     *feed // nil once it is dropped
	stream                   *Stream
	id                       int64
	// cursor is the revision up to which it has brought every event. It is never above the feed's.
	cursor int64
	// createdAt is the store's revision when the server made the watcher.
	createdAt int64
	// askedBefore is how many progress requests the stream had sent before the create.
	askedBefore uint64

	state sourceState
	// fromPresent is set if it was created without a start revision.
	fromPresent bool
	// synced is set once its cursor has reached createdAt. From then on it has no history to fetch, and
	// so a compaction of what it started from cannot end it.
	synced bool
	// shared is set while it is in Stream.shared.
	shared bool
	// age counts the passes of [Stream.age] that have found it watching, up to provenAge.
	age uint8
	// needsSweep is set if it, or the source that it follows, has had events since the last progress: see [Stream.sweep].
	needsSweep bool
}

type sourceState uint8

const (
	unsent    sourceState = iota // it is on the control queue
	waiting                      // it is not sent, and waits for the answer to another create
	creating                     // its create is in flight
	watching                     // the server has it
	cancelled                    // its cancel has yet to be answered
	sweeping                     // as cancelled, and it was created only to sweep its id
)

// works reports whether src can bring events.
func (src *source) works() bool { return src.state == watching && src.stream.role != closed }

// addSource queues a source for f, which has at most one.
func (s *Stream) addSource(f *feed) *source {
	src := &source{feed: f, stream: s, cursor: now}
	if f.sources[0] == nil {
		f.sources[0] = src
	} else {
		f.sources[1], src.needsSweep = src, f.sources[0].needsSweep
	}
	s.sources++
	s.unsynced++
	s.watches += int(f.size)
	s.idleFor = 0
	s.queue.Create(src)
	return src
}

// markSent takes src off the control queue, into the state waiting or creating.
func (s *Stream) markSent(src *source, state sourceState) {
	s.queue.Remove(src)
	s.sent.Push(src)
	src.state = state
	s.engine.forgetUnsent(src.feed)
}

// advance records that src has brought every event up to revision.
func (src *source) advance(revision int64) {
	src.cursor = max(src.cursor, revision)
	if !src.synced && src.cursor >= src.createdAt {
		src.synced, src.feed.placement = true, current
		src.stream.unsynced--
	}
}

// drop takes src from its feed, and has the server forget it. If its create is in flight, the cancel
// waits for the answer, which brings the id.
func (src *source) drop() {
	s := src.stream
	src.detach()
	switch {
	case s.role == closed:
	case src.state == creating:
		s.unwantedCreates++
	case src.state == watching:
		s.cancel(src)
	}
}

// detach takes src from its feed, and sends nothing.
func (src *source) detach() {
	s, f := src.stream, src.feed
	if src.state == unsent {
		s.queue.Remove(src)
	} else {
		s.sent.Remove(src)
	}
	s.unshare(src)
	if src.state == watching {
		s.countWatchers(-1)
		delete(s.fragments, src.id)
	}
	if !src.synced {
		s.unsynced--
	}
	s.sources--
	s.watches -= int(f.size)
	if f.sources[0] == src {
		f.sources[0] = f.sources[1]
	}
	f.sources[1], src.feed = nil, nil
}

func (e *Engine) dropSources(f *feed) {
	for f.sources[0] != nil {
		f.sources[0].drop()
	}
}

func (s *Stream) countWatchers(n int) {
	s.watchers += n
	s.engine.config.Counters.Watchers += n
}

// cancel queues the cancel of a source that has no feed.
func (s *Stream) cancel(src *source) {
	src.state = cancelled
	s.queue.Cancel(control.Cancel{ID: src.id})
}

// sweep is called when the server has freed the id of src.
//
// etcd keeps the responses that were queued for a cancelled id in memory, until the stream ends or the
// id is created again. A pause or a move cancels a busy watcher that the stock client would have kept,
// so the engine cleans up: it creates the id once more, from a revision that will never come, and
// cancels that too. If that brings events there may be more, and another sweep follows.
func (s *Stream) sweep(src *source) {
	if src.needsSweep && s.takesSources() && s.server.Barriers && s.ids == echoed {
		s.queue.Cancel(control.Cancel{ID: src.id, Sweep: true})
	}
}

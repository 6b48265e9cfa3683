package engine

import (
	"iter"
	"math"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Three things about etcd make progress hard. It answers a progress request only if every watch on the
// stream has caught up. Its answer does not name the request. And the answer to a later create may
// overtake it.
//
// The engine also requests progress for its own needs, which callers must not see. So for each answer
// it works out which feeds the answer covers, and for which callers it is recent enough.

const (
	// maxProgressPause is the most ticks between two requests that go unanswered.
	maxProgressPause = 10
	// feedsPerTick spaces requests out on a large stream, where each costs the server
	// a walk over every watch under the store's lock.
	feedsPerTick = 10_000
)

// need is how much a stream wants an answer to a progress request.
type need uint8

const (
	notNeeded need = iota
	ifStale        // the next answer to a create shows whether cursors are behind the store
	due            // ticks repeat the request until it is answered
)

// phase is how far a round has got. A round serves all calls of RequestProgress that came before it
// began. Only one round runs at a time.
type phase uint8

const (
	noRound       phase = iota
	awaitingFloor       // the answer to a create will give progress.floor
	awaitingAnswer
)

type progress struct {
	// asked counts requests. Answers come in order, but some never do, so answered
	// is only a lower bound on the number of the request that was last answered.
	asked, answered uint64
	// reached is a revision that every live feed's cursor has reached. It may be too high while need is
	// due.
	reached int64
	// oldest is a revision that they have all certainly reached, or 0 if there has been no feed.
	oldest int64

	need need
	// wait is the number of ticks until the request is repeated. pause is the wait after that, and
	// grows.
	wait, pause int

	phase phase
	// round is the number of the last RequestProgress call that the latest round serves. Any answer at
	// or above floor is recent enough for those calls.
	round uint64
	floor int64
}

func (s *Stream) askProgress() { s.conn.wantProgress, s.conn.progress.need = true, due }

// hurry asks for progress at once, unless a request is already on its way or being repeated.
func (s *Stream) hurry() {
	if p := &s.conn.progress; s.conn.dialect == wire.Etcd && p.asked == p.answered && s.watches < feedsPerTick {
		s.askProgress()
	} else {
		p.need = due
	}
}

// sawAnswer takes the store's revision from the answer to a create, which was sent during the given
// round, and requests progress if that was what it was waiting for.
func (s *Stream) sawAnswer(round uint64, revision int64) {
	switch p := &s.conn.progress; {
	case p.phase == awaitingFloor && round == p.round:
		p.phase, p.floor = awaitingAnswer, revision
		s.askProgress()
	case p.need == ifStale && revision > p.reached:
		s.askProgress()
	case p.need == ifStale:
		p.need = notNeeded
	}
}

// covers reports whether a progress answer at revision holds for the live feed f. It does not if the
// server gave it before it had f.
func (p *progress) covers(f *feed, revision int64) bool {
	if revision > f.createdAt { // so the server had f when it answered
		p.answered = max(p.answered, f.progressBefore+1)
	}
	return revision <= f.cursor || f.progressBefore < p.answered
}

// RequestProgress has a progress notice sent to every present subscriber. It returns the number of this call.
func (e *Engine) RequestProgress() uint64 {
	e.progressCalls++
	for _, s := range e.streams {
		switch p := &s.conn.progress; {
		case s.conn.dialect == wire.Unknown: // the subscribers are owed it when they resume
		case s.conn.dialect != wire.Etcd:
			s.conn.wantProgress = true
		case p.phase != noRound:
			p.need, p.wait, p.pause = due, 0, 0
		default:
			s.beginRound()
		}
		s.wake()
	}
	return e.progressCalls
}

// AwaitProgress includes sub, which has just subscribed, in an earlier call of [Engine.RequestProgress].
func (sub *Subscriber) AwaitProgress(call uint64) { sub.progressCalls = call - 1 }

// KeepProgressPrivate leaves sub, which has just subscribed, out of [Engine.RequestProgress]. Only
// [Engine.RequestProgressFor] reaches it.
func (sub *Subscriber) KeepProgressPrivate() { sub.private, sub.progressCalls = true, math.MaxUint64 }

// RequestProgressFor is [Engine.RequestProgress] for a subscriber whose progress is private.
func (e *Engine) RequestProgressFor(sub *Subscriber) {
	if sub.feed != nil {
		sub.progressCalls = min(sub.progressCalls, e.progressCalls)
		e.RequestProgress()
	}
}

func (s *Stream) beginRound() {
	p := &s.conn.progress
	p.round, p.phase, p.floor = s.engine.progressCalls, awaitingAnswer, 0
	if p.asked == p.answered {
		s.askProgress()
	} else { // a stale answer may be on its way
		p.phase, s.conn.wantAnswer = awaitingFloor, true
	}
}

// owe arranges progress for a subscriber that had no live feed when it was requested.
func (s *Stream) owe() {
	switch p := &s.conn.progress; {
	case s.conn.dialect != wire.Etcd:
	case p.round < s.engine.progressCalls && p.phase == noRound:
		s.beginRound()
	default:
		p.need = due
	}
}

// Refresh brings the cursors of idle feeds up to the store's revision, unseen by callers.
func (s *Stream) Refresh() {
	if p := &s.conn.progress; s.conn.dialect == wire.Etcd {
		p.need = max(p.need, ifStale)
		if s.conn.heirs.Len() > 0 { // a hand-over may be waiting for another try
			p.need = due
		}
		if s.engine.config.Checkpoints {
			s.conn.refreshes++
		}
	}
	s.Probe()
}

// NeedsTick reports whether the driver is to call [Stream.Tick] in about 100 ms.
func (s *Stream) NeedsTick() bool {
	s.conn.ticking = s.progressDue()
	return s.conn.ticking
}

func (s *Stream) progressDue() bool {
	return s.conn.progress.need == due && s.conn.dialect == wire.Etcd
}

// Tick repeats a progress request that may have been dropped. Call [Stream.Take] next.
func (s *Stream) Tick() {
	p := &s.conn.progress
	switch {
	case !s.progressDue():
	case s.conn.live.Empty(): // nothing would answer, and a feed that opens asks again
		p.need, p.pause = notNeeded, 0
	case p.wait > 0:
		p.wait--
	default:
		s.conn.wantProgress = true
		p.wait = p.pause + s.conn.byID.Len()/feedsPerTick
		p.pause = min(p.pause+1, maxProgressPause)
	}
}

// streamProgress takes the answer to a progress request.
func (s *Stream) streamProgress(h wire.Header) {
	p := &s.conn.progress
	if p.answered >= p.asked || h.Revision <= 0 {
		return // nobody asked
	}
	p.answered++
	if s.conn.dialect != wire.Etcd {
		s.passOnProgress(h)
		return
	}
	round, inRound, fresh := p.round, p.phase != noRound, p.phase != awaitingFloor && h.Revision >= p.floor
	p.reached, p.pause = h.Revision, 0
	if inRound && !fresh {
		p.need = due
	} else if p.need == due {
		p.need = notNeeded
	}
	coversAll := true
	for f := range paced(s, s.conn.live.All()) {
		if !p.covers(f, h.Revision) || s.conn.fragments[f.id] != nil {
			p.need, coversAll = due, false
			s.conn.wantProgress = s.conn.wantProgress || p.answered < p.asked // each answer raises the bound
			continue
		}
		if fresh && round > 0 {
			s.serveRound(f, h, round)
		}
		f.cursor = max(f.cursor, h.Revision)
	}
	if coversAll {
		p.oldest = h.Revision
		s.caughtUp()
	}
	for f := range paced(s, s.conn.live.All()) {
		s.settle(f)
		if s.regroup(f); f.state == live {
			f.sweep = noSweep // unless it has further events
		}
	}
	if fresh && inRound {
		p.phase = noRound
		if p.round < s.engine.progressCalls {
			s.beginRound()
		}
	}
}

func (s *Stream) serveRound(f *feed, h wire.Header, round uint64) {
	p := &s.conn.progress
	s.walkWithRiders(f, func(sub *Subscriber) {
		switch at := max(sub.position(), s.engine.untrustedProgress); {
		case sub.progressCalls >= round:
		case at > h.Revision: // progress never goes back
			if at <= s.conn.head {
				p.need = due
			}
		case sub.sink.Progress(h, round):
			sub.progressCalls = round
			if sub.private && round == s.engine.progressCalls {
				sub.progressCalls = math.MaxUint64
			}
		}
	})
}

// passOnProgress takes an answer from a server whose progress may overtake events. The engine never
// asks such a server for its own needs. Callers get the answer as it is, and no cursor moves.
func (s *Stream) passOnProgress(h wire.Header) {
	if !s.engine.admitUntrusted(h.Revision) {
		return
	}
	for f := range paced(s, s.conn.live.All()) {
		if s.conn.progress.covers(f, h.Revision) {
			s.notify(f.everyone(), h, s.engine.progressCalls)
		}
	}
}

// feedProgress takes the periodic notice that WithProgressNotify asks for. Every
// etcd queues it behind the feed's events.
func (s *Stream) feedProgress(f *feed, h wire.Header) {
	if !f.spec.ProgressNotify || h.Revision <= 0 {
		return
	}
	if s.conn.dialect < wire.OldEtcd {
		if s.engine.admitUntrusted(h.Revision) {
			s.notify(f.subscribers.All(), h, 0)
		}
		return
	}
	if h.Revision >= s.engine.untrustedProgress {
		s.notify(f.subscribers.All(), h, 0)
	}
	f.cursor = max(f.cursor, h.Revision)
	s.settle(f)
}

// admitUntrusted reports whether progress that moves no cursor may be passed on. It may unless it goes
// back.
func (e *Engine) admitUntrusted(revision int64) bool {
	if revision < e.untrustedProgress {
		return false
	}
	e.untrustedProgress = revision
	return true
}

func (s *Stream) notify(subscribers iter.Seq[*Subscriber], h wire.Header, answers uint64) {
	for sub := range paced(s, subscribers) {
		if sub.position() <= h.Revision {
			sub.sink.Progress(h, answers)
		}
	}
}

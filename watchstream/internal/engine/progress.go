package engine

import (
	"cmp"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Three things about etcd make progress hard. It answers a progress request only if every watcher on
// the stream is synced. Its answer does not name the request. And the answer to a later create may
// overtake it.
//
// The engine also requests progress for its own needs, which callers must not see. So for each answer
// it works out which sources the answer covers, and for which callers it is recent enough.

const (
	// maxProgressWait is the longest wait between two requests that go unanswered.
	maxProgressWait = time.Second
	// waitPerWatcher spaces requests out on a large stream, where each costs the server a walk over
	// every watcher under the store's lock.
	waitPerWatcher = 10 * time.Microsecond
)

// Audience is a set of subscribers that are given progress together. The zero value is ready to use.
type Audience struct {
	// TrustedOnly keeps from it the notices of servers whose progress may overtake events.
	TrustedOnly bool
	// lastCall is the number of the latest call of RequestProgress for it.
	lastCall uint64
}

// need is how much a stream wants an answer to a progress request.
type need uint8

const (
	notNeeded need = iota
	ifStale        // the next answer to a create shows whether cursors are behind the store
	due            // ticks repeat the request until it is answered
)

// phase is how far a round has got. A round serves all calls of RequestProgress that came before it
// began. A stream has one at a time.
type phase uint8

const (
	noRound       phase = iota
	awaitingFloor       // the answer to a create will give progress.floor
	awaitingAnswer
)

// progress is the state of one stream's progress requests.
type progress struct {
	// wanted asks for a request to be sent.
	wanted bool
	// postponed asks for one at the next tick that finds all sources created. It is for a server whose
	// progress cannot be trusted, which is asked only for callers.
	postponed bool
	// asked counts requests. Answers come in order, but some never do, so answered is only a lower
	// bound on the number of the request that was last answered.
	asked, answered uint64
	// askedEarly is set if a source was catching up at the latest request.
	askedEarly bool
	// reached is a revision that every source's cursor has reached. It may be too high while need is due.
	reached int64

	need need
	// dropped counts the requests that ticks have sent since the last answer, and wait is the time
	// until the next.
	dropped int
	wait    time.Duration

	phase phase
	// round is the number of the last RequestProgress call that the latest round serves. Any answer at
	// or above floor is recent enough for those calls.
	round uint64
	floor int64
}

// RequestProgress has a progress notice sent to every present subscriber of the audience, which is the
// engine's own if it is nil. It returns the number of this call.
func (e *Engine) RequestProgress(a *Audience) uint64 {
	e.progressCalls++
	a = cmp.Or(a, &e.callers)
	a.lastCall = e.progressCalls
	for _, s := range e.streams {
		switch p := &s.progress; {
		case !s.connected: // it asks when its sources have been created
			p.postponed = true
		case !s.server.TrustedProgress:
			p.wanted = p.wanted || !a.TrustedOnly
		case p.phase != noRound:
			p.need, p.dropped, p.wait = due, 0, 0
		default:
			s.beginRound()
		}
	}
	e.finishCall()
	return e.progressCalls
}

func (e *Engine) audienceOf(sub *Subscriber) *Audience {
	return cmp.Or(sub.sink.Audience(), &e.callers)
}

// owes reports whether sub has yet to be given a notice that was requested for it.
func (e *Engine) owes(sub *Subscriber) bool {
	return sub.owed || sub.progressCall < e.audienceOf(sub).lastCall
}

// mayOwe reports whether a subscriber of f may be owed a notice. It is exact for a feed of one subscriber,
// as most are, so that a request for one audience posts nothing to the feeds of the others.
func (e *Engine) mayOwe(f *feed) bool {
	first := f.subscribers.Front()
	alone := first != nil && f.subscribers.After(first) == nil && f.outbox == nil && !f.isPrefix()
	return !alone || e.owes(first)
}

// askAgain arranges progress for a subscriber that could not be given it when it came.
func (e *Engine) askAgain() {
	for _, s := range e.streams {
		s.askAgain()
	}
}

func (s *Stream) askAgain() {
	switch p := &s.progress; {
	case !s.server.TrustedProgress:
	case p.round < s.engine.progressCalls && p.phase == noRound:
		s.beginRound()
	default:
		p.need = due
	}
}

func (s *Stream) beginRound() {
	p := &s.progress
	p.round, p.phase, p.floor = s.engine.progressCalls, awaitingAnswer, 0
	if p.asked == p.answered {
		p.ask()
	} else { // a stale answer may be on its way
		p.phase, s.wantsAnswer = awaitingFloor, true
	}
}

func (p *progress) ask() { p.wanted, p.need = true, due }

// sawRevision takes the store's revision from the answer to a create, which was sent during the given
// round, and requests progress if that was what it was waiting for.
func (s *Stream) sawRevision(round uint64, revision int64) {
	switch p := &s.progress; {
	case p.phase == awaitingFloor && round == p.round:
		p.phase, p.floor = awaitingAnswer, revision
		p.ask()
	case p.need == ifStale && revision > p.reached:
		p.ask()
	case p.need == ifStale:
		p.need = notNeeded
	}
}

// refresh has the next answer to a create bring idle cursors up to the store's revision.
func (s *Stream) refresh() {
	if !s.server.TrustedProgress || s.watchers == 0 {
		return
	}
	s.progress.need = max(s.progress.need, ifStale)
	if s.engine.config.Checkpoints && s.role != standby {
		s.refreshes++
	}
}

func (s *Stream) progressDue() bool { return s.progress.need == due && s.server.TrustedProgress }

// catchingUp reports whether the server has a source of s that is not synced, for which it drops progress requests.
func (s *Stream) catchingUp() bool { return s.unsynced > s.sources-s.watchers }

// keepsCallersWaiting reports whether the server may have dropped a request that callers are waiting for.
func (p *progress) keepsCallersWaiting() bool { return p.askedEarly && p.phase == awaitingAnswer }

func (e *Engine) liveStreamKeepsCallersWaiting() bool {
	s := e.streamIn(live)
	return s != nil && s.progress.keepsCallersWaiting()
}

// askIfCaughtUp repeats a request that callers are waiting for, as soon as it can be answered.
func (s *Stream) askIfCaughtUp() {
	if s.progress.keepsCallersWaiting() && !s.catchingUp() {
		s.progress.ask()
	}
}

// repeatProgress repeats a request that may have been dropped.
func (s *Stream) repeatProgress(elapsed time.Duration) {
	p := &s.progress
	p.wait = max(0, p.wait-elapsed)
	switch {
	case p.postponed && !s.server.TrustedProgress && s.watchers == s.sources:
		p.postponed, p.wanted = false, true
	case !s.progressDue() || p.wait > 0:
	case s.watchers == 0: // nothing would answer, and a source that is created asks again
		p.need, p.dropped = notNeeded, 0
	default:
		p.wanted = true
		p.dropped++
		p.wait = min(time.Duration(p.dropped)*quickTick, maxProgressWait) + time.Duration(s.watchers)*waitPerWatcher
	}
}

// covers reports whether an answer at revision holds for src. It does not if the server gave it before
// it had that watcher.
func (p *progress) covers(src *source, revision int64) bool {
	return revision > src.createdAt || revision <= src.cursor || src.askedBefore < p.answered
}

// streamProgress takes the answer to a progress request.
func (s *Stream) streamProgress(h wire.Header) {
	p := &s.progress
	if p.answered >= p.asked || h.Revision <= 0 {
		return // nobody asked
	}
	p.answered++
	if !s.server.TrustedProgress {
		s.passOnProgress(h)
		return
	}
	inRound, fresh := p.phase != noRound, p.phase != awaitingFloor && h.Revision >= p.floor
	var serves uint64
	if fresh {
		serves = p.round
	}
	p.reached, p.dropped = h.Revision, 0
	if inRound && !fresh {
		p.need = due
	} else if p.need == due {
		p.need = notNeeded
	}
	s.forEachSource(func(src *source) { s.applyProgress(src, h, serves) }, func() {
		if inRound && fresh {
			s.finishRound()
		}
		s.checkpointIfDue(h)
	})
}

// applyProgress advances src to an answer, which serves the calls of RequestProgress up to round.
func (s *Stream) applyProgress(src *source, h wire.Header, round uint64) {
	if src.state != watching || s.role == closed {
		return
	}
	e, f, p := s.engine, src.feed, &s.progress
	if h.Revision > src.createdAt { // so it answers a request that came after the create
		p.answered = max(p.answered, src.askedBefore+1)
	}
	if !p.covers(src, h.Revision) || s.fragments[src.id] != nil {
		p.need = due
		p.wanted = p.wanted || p.answered < p.asked // each answer raises the bound
		return
	}
	src.advance(h.Revision)
	f.cursor = max(f.cursor, h.Revision)
	if round > 0 && !f.unused() && e.mayOwe(f) {
		e.post(f, news{kind: answer, header: h, round: round, delays: s})
	}
	s.settle(src)
	if src.feed != nil {
		src.needsSweep = false // unless it has further events
	}
}

func (s *Stream) finishRound() {
	s.progress.phase = noRound
	if s.progress.round < s.engine.progressCalls {
		s.beginRound()
	}
}

// passOnProgress takes an answer from a server whose progress may overtake events. The engine never
// asks such a server for its own needs. Callers get the answer as it is, and no cursor moves.
func (s *Stream) passOnProgress(h wire.Header) {
	e := s.engine
	if h.Revision < e.untrustedProgress { // another stream has answered since, and progress never goes back
		s.progress.postponed = true
		return
	}
	e.untrustedProgress = h.Revision
	s.forEachSource(func(src *source) {
		if src.givesNotices() && s.progress.covers(src, h.Revision) && h.Revision >= e.untrustedProgress {
			e.post(src.feed, news{kind: notice, header: h, round: e.progressCalls})
		}
	}, nil)
}

// givesNotices holds for only one source of a feed, so that notices come no more often with two.
func (src *source) givesNotices() bool {
	best, _ := src.feed.rankedSources()
	return src == best && src.state == watching
}

// sourceProgress takes the periodic notice that WithProgressNotify asks for.
func (s *Stream) sourceProgress(src *source, h wire.Header) {
	e, f := s.engine, src.feed
	if !f.spec.ProgressNotify || h.Revision <= 0 {
		return
	}
	passOn := src.givesNotices() && h.Revision >= e.untrustedProgress
	if s.server.TrueRevisions {
		src.advance(h.Revision)
		f.cursor = max(f.cursor, h.Revision)
	} else {
		e.untrustedProgress = max(e.untrustedProgress, h.Revision)
	}
	if passOn {
		e.post(f, news{kind: notice, header: h})
	}
	s.settle(src)
}

// checkpointIfDue has checkpoints given once the latest refresh has finished. If etcd withholds progress
// until the next refresh, they are given then, since events may have moved the cursors. They cost no
// request. Of h it uses all but the revision.
func (s *Stream) checkpointIfDue(h wire.Header) {
	finished := s.refreshes > 1 || (s.refreshes == 1 && s.progress.need == notNeeded)
	if !finished || s.Busy() || s.role == closed {
		return
	}
	s.refreshes = 0
	s.forEachSource(func(src *source) {
		if f := src.feed; src.state == watching && (f.spec.ProgressNotify || (f.isPrefix() && !f.unused())) {
			s.engine.post(f, news{kind: checkpoint, header: h.At(max(s.head, s.engine.timeline.Revision))})
		}
	}, nil)
}

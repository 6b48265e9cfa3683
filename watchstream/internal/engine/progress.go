package engine

import "github.com/watchstream/etcdwatch/watchstream/internal/wire"

// etcd answers a progress request only if every watch on the stream has caught up,
// its answer does not name the request, and a later Created may overtake it. The
// engine asks for its own sake too, and callers must not see that. So for each answer
// it works out which feeds the answer covers, and which callers it is fresh enough for.

const (
	// maxProgressBackoff is the most ticks between two requests that go unanswered.
	maxProgressBackoff = 10
	// feedsPerTick spaces requests out on a large stream, where each costs the server
	// a walk over every watch under the store's lock.
	feedsPerTick = 10_000
)

type progress struct {
	// asked counts requests. Answers come in order, but some never do, so answered
	// is only a lower bound on the number of the request that was last answered.
	asked, answered uint64
	queued          bool
	// reached is a revision that every live feed's cursor has reached, unless due is set.
	reached int64

	// A round serves the first `round` calls of RequestProgress, and the next does not
	// begin before it is over. Any answer at or above floor is fresh enough for it.
	// While the floor is not known, the round waits for the answer to a create.
	round         uint64
	floor         int64
	inRound       bool
	awaitingFloor bool

	// refresh is set until the store's revision shows whether cursors are stale.
	refresh bool

	// due is set while an answer is needed. Ticks then repeat the request.
	due           bool
	ticking       bool // what NeedsTick last told the driver
	wait, backoff int
}

func (p *progress) take() bool {
	if !p.queued {
		return false
	}
	p.queued = false
	p.asked++
	return true
}

func (p *progress) ask() { p.queued, p.due = true, true }

// sawAnswer takes the revision in the answer to a create that was sent in round.
func (p *progress) sawAnswer(round uint64, revision int64) {
	if p.awaitingFloor && round == p.round {
		p.awaitingFloor, p.floor = false, revision
		p.ask()
	}
	if p.refresh {
		p.refresh = false
		if revision > p.reached {
			p.ask()
		}
	}
}

// covers reports whether an answer at revision speaks for the live feed f.
func (p *progress) covers(f *feed, revision int64) bool {
	if revision > f.createdAt { // so the server had f when it answered
		p.answered = max(p.answered, f.progressBefore+1)
	}
	return revision <= f.cursor || f.progressBefore < p.answered
}

// RequestProgress has a progress notice sent to every present subscriber.
func (e *Engine) RequestProgress() {
	e.progressCalls++
	for _, s := range e.streams {
		switch p := &s.conn.progress; {
		case s.conn.dialect == wire.Unknown: // the subscribers are owed it when they resume
		case s.conn.dialect != wire.Etcd:
			p.queued = true
		case p.inRound:
			p.due, p.wait, p.backoff = true, 0, 0
		default:
			s.beginRound()
		}
		s.wake()
	}
}

func (s *Stream) beginRound() {
	p := &s.conn.progress
	p.round, p.inRound, p.floor = s.engine.progressCalls, true, 0
	if p.asked == p.answered {
		p.ask()
	} else { // a stale answer may be on its way
		p.awaitingFloor, s.conn.wantAnswer = true, true
	}
}

// owe arranges progress for a subscriber that had no live feed when it was requested.
func (s *Stream) owe() {
	switch p := &s.conn.progress; {
	case s.conn.dialect != wire.Etcd:
	case p.round < s.engine.progressCalls && !p.inRound:
		s.beginRound()
	default:
		p.due = true
	}
}

// Refresh brings the cursors of idle feeds up to the store's revision, unseen by callers.
func (s *Stream) Refresh() {
	if s.conn.dialect == wire.Etcd {
		s.conn.progress.refresh = true
		s.Ping()
	}
}

// NeedsTick reports whether the driver is to call [Stream.Tick] in about 100 ms.
func (s *Stream) NeedsTick() bool {
	s.conn.progress.ticking = s.progressDue()
	return s.conn.progress.ticking
}

func (s *Stream) progressDue() bool { return s.conn.progress.due && s.conn.dialect == wire.Etcd }

// Tick repeats a progress request that may have been dropped. Call [Stream.Take] next.
func (s *Stream) Tick() {
	p := &s.conn.progress
	switch {
	case !s.progressDue():
	case s.conn.live.Empty(): // nothing would answer, and a feed that opens asks again
		p.due = false
	case p.wait > 0:
		p.wait--
	default:
		p.queued = true
		p.wait = p.backoff + s.conn.byID.Len()/feedsPerTick
		p.backoff = min(p.backoff+1, maxProgressBackoff)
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
	fresh := !p.awaitingFloor && h.Revision >= p.floor
	p.reached, p.backoff = h.Revision, 0
	p.due = p.inRound && !fresh
	for f := range s.conn.live.All() {
		if !p.covers(f, h.Revision) || s.conn.fragments[f.id] != nil {
			p.due = true
			p.queued = p.queued || p.answered < p.asked // each answer raises the bound
			continue
		}
		if fresh {
			s.serveRound(f, h)
		}
		f.cursor = max(f.cursor, h.Revision)
	}
	for f := range s.conn.live.All() {
		s.settle(f)
	}
	if fresh && p.inRound {
		p.inRound = false
		if p.round < s.engine.progressCalls {
			s.beginRound()
		}
	}
}

func (s *Stream) serveRound(f *feed, h wire.Header) {
	p := &s.conn.progress
	for sub := range f.subscribers.All() {
		switch at := max(sub.position(), s.engine.untrustedProgress); {
		case sub.progressCalls >= p.round:
		case at > h.Revision: // progress never goes back
			p.due = p.due || at <= s.conn.head
		case sub.sink.Progress(h):
			sub.progressCalls = p.round
		}
	}
}

// passOnProgress takes an answer that cannot be trusted to follow the events before
// it. Only callers ask such a server, and they get what it says; no cursor moves.
func (s *Stream) passOnProgress(h wire.Header) {
	if !s.engine.admitUntrusted(h.Revision) {
		return
	}
	for f := range s.conn.live.All() {
		if s.conn.progress.covers(f, h.Revision) {
			f.notify(h)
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
			f.notify(h)
		}
		return
	}
	if h.Revision >= s.engine.untrustedProgress {
		f.notify(h)
	}
	f.cursor = max(f.cursor, h.Revision)
	s.settle(f)
}

// admitUntrusted keeps progress that moves no cursor from going back.
func (e *Engine) admitUntrusted(revision int64) bool {
	if revision < e.untrustedProgress {
		return false
	}
	e.untrustedProgress = revision
	return true
}

func (f *feed) notify(h wire.Header) {
	for sub := range f.subscribers.All() {
		if sub.position() <= h.Revision {
			sub.sink.Progress(h)
		}
	}
}

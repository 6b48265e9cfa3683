package engine

import (
	"cmp"
	"time"
)

const (
	// A stream is ticked every slowTick, or every quickTick while a progress request is due. The latter
	// is the period of etcd's catch-up loop.
	slowTick, quickTick = time.Second, 100 * time.Millisecond
	// linger is how long a stream without sources is kept, while the engine has watches.
	linger = 20 * time.Second
	// patience is how long the watches that cannot leave a failing stream wait for it to recover.
	patience = time.Minute
	// These bound the wait of [Stream.reviewLater].
	firstReviewWait, maxReviewWait = 2 * time.Second, 10 * time.Minute
	// standbyPause is the time after a standby has failed for good before another is tried.
	standbyPause = 15 * time.Second

	// probesPerPeriod is how many streams of a client are probed in one period. With more streams than
	// this, each has its turn less often.
	probesPerPeriod = 15
	// watchersPerRefresh is how many watchers on a stream add one more period between its refreshes. To
	// answer a refresh, the server walks every watcher under its store's lock.
	watchersPerRefresh = 100_000
	// probesPerLoggedProbe thins out the probes of a server that logs a line for each.
	probesPerLoggedProbe = 24

	// A source is proven at provenAge, which it reaches between one and two agePeriods after its creation.
	agePeriod = 5 * time.Second
	provenAge = 2
)

// timers is a stream's sense of time.
type timers struct {
	ticksQuickly bool
	// idleFor is how long it has had no source, and failingFor how long it has been failing with no new revision.
	idleFor, failingFor    time.Duration
	sinceRefresh, sinceAge time.Duration
	// untilReview is 0 unless a review is to come. reviewWait is the wait that was last chosen for one.
	untilReview, reviewWait time.Duration
	// untilProbe is the time until it asks for a turn to probe or, if hasTurn is set, until that turn.
	untilProbe    time.Duration
	hasTurn       bool
	skippedProbes int
	// refreshes counts those since the last checkpoint, if checkpoints are on.
	refreshes int
}

// Tick says how much time has passed since the last call, or since the stream connected.
func (s *Stream) Tick(elapsed time.Duration) {
	if s.role == closed || !s.connected {
		return
	}
	e := s.engine
	if s.sources == 0 {
		s.idleFor += elapsed
	}
	if s.role == live {
		e.standbyWait = max(0, e.standbyWait-elapsed)
	}
	s.repeatProgress(elapsed)
	s.probeInTurn(elapsed)
	s.age(elapsed)
	s.reviewIfDue(elapsed)
	s.scheduleTick()
	s.awaitRecovery(elapsed)
	e.finishCall()
}

func (s *Stream) scheduleTick() {
	next := slowTick
	if s.engine.config.probePeriod() > 0 {
		next = min(next, s.untilProbe)
	}
	if s.ticksQuickly = s.progressDue(); s.ticksQuickly {
		next = min(next, quickTick)
	}
	s.driver.TickIn(next)
}

// awaitRecovery closes a stream that has been failing for too long. Each watch that is left on it then
// gets a new first source, or the server's reason for refusing one. But while no other stream can
// connect, this one is their best hope.
func (s *Stream) awaitRecovery(elapsed time.Duration) {
	if !s.failing {
		s.failingFor = 0
		return
	}
	s.failingFor += elapsed
	next := cmp.Or(s.engine.streamIn(live), s.engine.streamIn(catchUp))
	if s.failingFor >= patience && (next == nil || next.connected) {
		s.close(nil)
	}
}

// reviewLater arranges another try for a feed on s whose second source was refused. The waits double,
// since a refusal may well last.
func (s *Stream) reviewLater() {
	if s.untilReview == 0 {
		s.reviewWait = min(max(2*s.reviewWait, firstReviewWait), maxReviewWait)
		s.untilReview = s.reviewWait
	}
}

func (s *Stream) reviewIfDue(elapsed time.Duration) {
	if s.untilReview > 0 && s.untilReview <= elapsed {
		s.review()
	}
	s.untilReview = max(0, s.untilReview-elapsed)
}

// age is for a server whose progress cannot be trusted, where nothing shows that a quiet source is
// synced. If the server has not ended it as compacted within a few seconds, it has its history.
func (s *Stream) age(elapsed time.Duration) {
	s.sinceAge += elapsed
	if s.server.TrustedProgress || s.stalled || s.unsynced == 0 || len(s.engine.streams) == 1 || s.sinceAge < agePeriod {
		return
	}
	s.sinceAge = 0
	s.forEachSource(func(src *source) {
		if src.state == watching {
			src.age = min(src.age+1, provenAge)
			s.settle(src)
		}
	}, nil)
}

// probePeriod returns the time between two probes, which a refresh needs too, or 0 for never.
func (c *Config) probePeriod() time.Duration {
	if c.ProbePeriod == 0 || c.RefreshPeriod == 0 {
		return max(c.ProbePeriod, c.RefreshPeriod)
	}
	return min(c.ProbePeriod, c.RefreshPeriod)
}

func (s *Stream) probeInTurn(elapsed time.Duration) {
	config := s.engine.config
	period := config.probePeriod()
	s.untilProbe -= elapsed
	s.sinceRefresh += elapsed
	if period == 0 || s.untilProbe > 0 {
		return
	}
	if !s.hasTurn {
		if wait := s.driver.Turn(period / probesPerPeriod); wait > 0 {
			s.hasTurn, s.untilProbe = true, wait
			return
		}
	}
	s.hasTurn, s.untilProbe = false, period
	switch {
	case config.RefreshPeriod > 0 && s.sinceRefresh >= config.RefreshPeriod*time.Duration(1+s.watchers/watchersPerRefresh):
		s.sinceRefresh = 0
		s.refresh()
		s.probe()
	case config.ProbePeriod > 0:
		s.probe()
	}
}

// probe makes the server answer, which shows that the stream works and gives the store's revision.
func (s *Stream) probe() {
	if s.inflight.Len() > 0 {
		return
	}
	if s.server.LogsProbes(s.engine.timeline.History) {
		s.skippedProbes++
		if s.skippedProbes%probesPerLoggedProbe != 0 {
			return
		}
	}
	s.wantsAnswer = true
}

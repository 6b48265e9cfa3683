package core

import (
	"context"
	"errors"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// maxElapsed is the most time that one tick reports, so that a process that was suspended does not wake
// up to find every wait over.
const maxElapsed = 2 * time.Second

// stream is the [engine.Driver] of an [engine.Stream], and the [route.Stream] that failover sees. It
// makes attempts at a gRPC stream until the server answers on one, and ends with that.
type stream struct {
	pool   *Pool
	group  *group
	seat   route.Seat
	ctx    context.Context // ends when the engine closes the stream
	cancel context.CancelFunc
	// wake has room for one signal, so that giving it never blocks.
	wake chan struct{}
	// learners counts the attempts in a row that a learner refused. Only run uses it.
	learners int

	// The pool's mutex guards the rest.
	inEngine *engine.Stream
	opening  route.Opening
	// endAttempt ends the present attempt. It is nil before the first.
	endAttempt context.CancelCauseFunc
	addr       string
	connected  bool
	// stalled is set while it counts as that. moved is set once its watches have been told to leave a fault.
	stalled, moved bool
	// reconnecting is set if it takes the place of a stream that was given up, or has failed an attempt.
	reconnecting bool
	timer        *time.Timer
	lastTick     time.Time
	// openedAt is when its gRPC stream opened. probeTook is how long the server then took to answer, and
	// tokenWait how long it has taken since to check the token.
	openedAt             time.Time
	probeTook, tokenWait time.Duration
}

func newStream(g *group, inEngine *engine.Stream) *stream {
	s := &stream{pool: g.pool, group: g, inEngine: inEngine, wake: make(chan struct{}, 1), reconnecting: g.reconnecting}
	s.ctx, s.cancel = context.WithCancel(g.values)
	s.opening.FreshToken = inEngine.TokenRefusals() > 0
	s.seat = g.pool.Router.Join(s)
	return s
}

// locked runs f under the pool's mutex.
func (s *stream) locked(f func()) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	f()
}

// Wake implements [engine.Driver].
func (s *stream) Wake() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// Turn implements [engine.Driver].
func (s *stream) Turn(length time.Duration) time.Duration { return s.seat.Turn(length) }

// TickIn implements [engine.Driver]. Ticks have a timer of their own, since the sender may be stuck on a
// dead link just when they matter.
func (s *stream) TickIn(d time.Duration) {
	if s.timer == nil {
		s.lastTick, s.timer = time.Now(), time.AfterFunc(d, func() { s.locked(s.tick) })
	} else {
		s.timer.Reset(d)
	}
}

func (s *stream) tick() {
	now := time.Now()
	elapsed := min(now.Sub(s.lastTick), maxElapsed)
	s.lastTick = now
	s.inEngine.Tick(elapsed)
	s.awaitTokenCheck(elapsed)
}

// Connected implements [engine.Driver].
func (s *stream) Connected() (addr string) {
	change := report.Change{State: report.Connected, Endpoint: s.addr}
	if s.reconnecting || s.stalled {
		s.pool.Reporter.Report(change)
	} else {
		s.pool.Reporter.Routine(change)
	}
	s.probeTook = time.Since(s.openedAt)
	s.connected, s.reconnecting, s.group.reconnecting = true, false, false
	s.setStalled(false)
	return s.addr
}

// Stop implements [engine.Driver].
func (s *stream) Stop(cause error) {
	if cause != nil {
		s.report(report.Failed, cause)
	}
	s.setStalled(false)
	if s.timer != nil {
		s.timer.Stop()
	}
	s.cancel()
}

func (s *stream) report(state report.State, cause error) {
	s.pool.Reporter.Report(report.Change{State: state, Endpoint: s.addr, Err: cause})
}

func (s *stream) setStalled(stalled bool) {
	counters := &s.pool.counters
	switch {
	case stalled == s.stalled:
	case stalled:
		counters.Stalled++
		counters.Stalls++
	default:
		counters.Stalled--
	}
	s.stalled = stalled
}

func (s *stream) run(delay time.Duration) {
	// The streams that take over its feeds join the router first, so that the router keeps what it knows.
	defer s.seat.Leave()
	defer s.locked(s.finishJobs)
	for s.ctx.Err() == nil {
		opened, err := s.attempt(delay)
		if s.ctx.Err() != nil {
			return
		}
		retry := s.handleError(err, opened)
		if retry {
			s.locked(func() { delay = s.disconnect(err) })
		} else {
			s.locked(func() { s.inEngine.Fail(wire.StreamError(err, wire.ErrClusterChanged)) })
		}
	}
}

// finishJobs runs the engines' jobs until the stream is not busy. The mutex must be held.
func (s *stream) finishJobs() {
	for s.inEngine.Busy() {
		s.pool.rest()
		s.pool.Engines.Jobs.Work()
	}
}

// handleError takes the error that has ended an attempt, and ends any watch that caused it. It reports
// whether another attempt, or another stream, is worth making.
func (s *stream) handleError(err error, opened bool) (retry bool) {
	if errors.Is(err, errBetterMember) {
		return true
	}
	if wire.FromLearner(err) {
		s.learners++
		return !s.seat.OnlyLearners(s.learners)
	}
	s.learners = 0
	if size, ok := wire.Oversized(err); ok {
		// If the engine can tell which watch the request was for, only that watch has to end.
		var found bool
		s.locked(func() { found = s.inEngine.RejectOversized(size, err) })
		return found
	}
	return wire.Retryable(err, opened, requiresLeader(s.ctx))
}

// disconnect tells the engine that the attempt has ended. If the stream is to make another, it returns
// how long to wait for that.
func (s *stream) disconnect(cause error) (delay time.Duration) {
	if s.ctx.Err() != nil {
		return 0
	}
	if !s.moved {
		s.noteReconnect(cause)
	}
	s.inEngine.Disconnect()
	if s.connected || errors.Is(cause, errBetterMember) {
		return 0
	}
	return s.group.retryDelay()
}

// noteReconnect records that the stream's watches are to go on through another gRPC stream.
func (s *stream) noteReconnect(cause error) {
	s.pool.counters.Reconnects++
	if s.connected || (!s.reconnecting && !s.stalled) { // attempts that keep failing are reported once
		s.report(report.Reconnecting, cause)
	}
	s.reconnecting, s.group.reconnecting = true, true
}

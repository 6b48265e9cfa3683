package driver

import (
	"context"
	"errors"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/members"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	minBackoff = 20 * time.Millisecond
	maxBackoff = time.Second
)

// stream is the [engine.Driver] of an [engine.Stream]. It runs one session after another, until the
// engine stops it or it meets an error that a new session would not cure.
type stream struct {
	pool           *Pool
	ctx            context.Context
	cancel         context.CancelFunc
	requiresLeader bool
	// wake has room for one signal, so that giving it never blocks.
	wake chan struct{}

	// Only the stream's own goroutine uses these.
	seat  *members.Seat
	retry backoff.Backoff
	// failures counts the sessions in a row that ended soon after they began. learners counts the
	// sessions in a row that a learner refused.
	failures, learners int
	// staleToken is set if this stream replaces one whose token was refused, until it has opened.
	staleToken bool

	// Guarded by pool.mu.
	core    *engine.Stream
	session session
	state   report.State // zero before the first change
	addr    string       // of the last session that was answered
}

func newStream(values context.Context, p *Pool, core *engine.Stream) *stream {
	ctx, cancel := context.WithCancel(values)
	s := &stream{
		pool:           p,
		core:           core,
		ctx:            ctx,
		cancel:         cancel,
		requiresLeader: requiresLeader(values),
		wake:           make(chan struct{}, 1),
		retry:          backoff.Backoff{First: minBackoff, Limit: maxBackoff},
		failures:       core.Attempt(),
		staleToken:     core.Attempt() > 0,
	}
	for range min(s.failures-2, 16) { // continue the backoff of the streams that it replaces
		s.retry.Next()
	}
	return s
}

// Wake implements [engine.Driver].
func (s *stream) Wake() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// Established implements [engine.Driver].
func (s *stream) Established() {
	s.session.handshake, s.addr = time.Since(s.session.opened), s.session.addr
	s.core.Link.Addr = s.addr
	s.become(report.Connected, nil)
	if st := s.status(); st.Head < st.History.Revision {
		s.seat.Alert() // check for a rollback now, before new writes raise the revision and hide it
	}
}

// Stop implements [engine.Driver].
func (s *stream) Stop(cause error) {
	if cause != nil {
		s.become(report.Failed, cause)
	} else if s.state == report.Stalled {
		s.pool.counters.Stalled--
	}
	s.cancel()
}

// locked runs f under the pool's mutex.
func (s *stream) locked(f func()) {
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	f()
}

// become records a change of state and reports it. The mutex must be held.
func (s *stream) become(state report.State, cause error) {
	if s.state == state || s.ctx.Err() != nil {
		return
	}
	counters := &s.pool.counters
	if s.state == report.Stalled {
		counters.Stalled--
	}
	if state == report.Stalled {
		counters.Stalled++
		counters.Stalls++
	}
	tell := s.pool.Reporter.Report
	if s.state == 0 && state == report.Connected {
		tell = s.pool.Reporter.Routine
	}
	s.state, s.core.Link.Stalled = state, state == report.Stalled
	tell(report.Change{State: state, Endpoint: s.addr, Err: cause})
}

func (s *stream) run() {
	s.seat = s.pool.Members.Join(s)
	defer s.seat.Leave()
	for moving := false; ; {
		var delay time.Duration
		if !moving && s.failures > 1 { // the first retry does not wait
			delay = s.retry.Next()
		}
		began := time.Now().Add(delay)
		opened, err := s.runSession(delay)
		if s.ctx.Err() != nil {
			return
		}
		if _, moving = errors.AsType[symptomError](err); !moving && !s.survives(err, opened) {
			s.locked(func() { s.core.Fail(wire.StreamError(err, health.ErrClusterChanged)) })
			return
		}
		if time.Since(began) >= maxBackoff {
			s.failures = 0
			s.retry.Reset()
		}
		s.failures++
		s.locked(func() { s.reconnect(err, moving) })
	}
}

// survives reports whether another session is worth trying after err.
func (s *stream) survives(err error, opened bool) bool {
	if wire.FromLearner(err) {
		s.learners++
		return !s.seat.OnlyLearners(s.learners)
	}
	s.learners = 0
	if size, ok := wire.Oversized(err); ok {
		// If the engine can tell which watch the request was for, only that watch has to end.
		var found bool
		s.locked(func() { found = s.core.RejectOversized(size, err) })
		return found
	}
	return wire.Retryable(err, opened, s.requiresLeader)
}

func (s *stream) reconnect(cause error, moving bool) {
	s.pool.counters.Reconnects++
	if moving || s.state != report.Stalled { // a stalled stream that fails again is still stalled
		s.become(report.Reconnecting, cause)
	}
	s.session = session{number: s.session.number}
	s.core.Link.Addr = ""
	s.core.Disconnect()
}

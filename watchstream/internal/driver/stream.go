package driver

import (
	"context"
	"errors"
	"runtime"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/members"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	minBackoff = 20 * time.Millisecond
	maxBackoff = time.Second
	// slice is how many watches are ended before the mutex is let go.
	slice = 256
)

// errClientClosed is what gRPC says to the streams on a connection that is closed.
var errClientClosed = status.Error(codes.Canceled, "grpc: the client connection is closing")

// stream is the [engine.Driver] of an [engine.Stream]. It runs one session after
// another, until the engine stops it or an error comes that no other would mend.
type stream struct {
	pool   *Pool
	core   *engine.Stream // guarded by pool.mu
	ctx    context.Context
	cancel context.CancelFunc
	retry  backoff.Backoff
	// failures counts the sessions in a row that did not last.
	failures int
	// abandonedOpens counts those in a row. Sessions use it, one after another.
	abandonedOpens int

	// Both have room for one signal, so that giving it never blocks.
	wake, established chan struct{}

	// Guarded by pool.mu.
	state report.State  // zero before the first change
	link  *members.Link // of the last session that was answered
	peer  string
}

func newStream(values context.Context, p *Pool, core *engine.Stream) *stream {
	ctx, cancel := context.WithCancel(values)
	return &stream{
		pool:        p,
		core:        core,
		ctx:         ctx,
		cancel:      cancel,
		retry:       backoff.Backoff{First: minBackoff, Limit: maxBackoff},
		failures:    core.Attempt(),
		wake:        make(chan struct{}, 1),
		established: make(chan struct{}, 1),
	}
}

func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// Wake implements [engine.Driver].
func (s *stream) Wake() { signal(s.wake) }

// Established implements [engine.Driver].
func (s *stream) Established() {
	s.become(report.Connected, nil)
	signal(s.established)
}

// Stop implements [engine.Driver].
func (s *stream) Stop() {
	if s.state == report.Stalled {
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
	s.state = state
	tell(report.Change{State: state, Endpoint: s.peer, Err: cause})
}

func (s *stream) run() {
	m := newMonitor(s)
	defer m.close()

	var better *members.Link
	for {
		var delay time.Duration
		if better == nil && s.failures > 1 { // the first retry does not wait
			delay = s.retry.Next()
		}
		began := time.Now().Add(delay)
		session := s.startSession(better, delay)
		var cause error
		better, cause = m.follow(session.done)
		err := session.close()

		switch {
		case s.ctx.Err() != nil:
			better.Close()
			return
		case better != nil:
			err = cause
		case errors.Is(cause, errClientClosed):
			s.fail(cause)
			return
		case !s.survives(err, session.opened):
			s.fail(rpctypes.Error(err))
			return
		}
		if time.Since(began) >= maxBackoff {
			s.failures = 0
			s.retry.Reset()
		}
		s.failures++
		s.locked(func() { s.reconnect(err, better != nil) })
	}
}

// survives reports whether another session is worth trying after err.
func (s *stream) survives(err error, opened bool) bool {
	if size, ok := wire.Oversized(err); ok {
		// If it can be told which watch the message was for, only that one has to end.
		var found bool
		s.locked(func() { found = s.core.RejectOversized(size, err) })
		return found
	}
	return wire.Retryable(err, opened, requiresLeader(s.ctx))
}

func (s *stream) reconnect(cause error, moving bool) {
	s.pool.counters.Reconnects++
	if moving || s.state != report.Stalled { // one more failure is no news of a stalled stream
		s.become(report.Reconnecting, cause)
	}
	s.link = nil
	s.core.Disconnect()
}

func (s *stream) fail(err error) {
	for more := true; more; runtime.Gosched() {
		s.locked(func() { more = s.core.Fail(err, slice) })
	}
}

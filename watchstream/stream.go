package watchstream

import (
	"context"
	"errors"
	"runtime"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// stream is the [engine.Driver] of an [engine.Stream]. It runs one session after
// another, until the engine stops it or an error comes that no other would mend.
type stream struct {
	watcher *Watcher
	core    *engine.Stream // guarded by watcher.mu
	ctx     context.Context
	cancel  context.CancelFunc
	backoff backoff
	// abandonedOpens counts those in a row. Sessions use it, one after another.
	abandonedOpens int

	// Both have room for one signal, so that giving it never blocks.
	wake, established chan struct{}

	// Guarded by watcher.mu.
	state State       // zero before the first change
	link  *route.Link // of the last session that was answered
	peer  string
}

func newStream(values context.Context, w *Watcher, core *engine.Stream) *stream {
	ctx, cancel := context.WithCancel(values)
	return &stream{
		watcher:     w,
		core:        core,
		ctx:         ctx,
		cancel:      cancel,
		backoff:     backoff{failures: core.Attempt()},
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
	s.become(Connected, nil)
	signal(s.established)
}

// Stop implements [engine.Driver].
func (s *stream) Stop() {
	if s.state == Stalled {
		s.watcher.health.stalled--
	}
	s.cancel()
}

// locked runs f under the Watcher's mutex.
func (s *stream) locked(f func()) {
	s.watcher.mu.Lock()
	defer s.watcher.mu.Unlock()
	f()
}

// become records a change of state and reports it. The mutex must be held.
func (s *stream) become(state State, cause error) {
	if s.state == state || s.ctx.Err() != nil {
		return
	}
	health := &s.watcher.health
	if s.state == Stalled {
		health.stalled--
	}
	if state == Stalled {
		health.stalled++
		health.stalls++
	}
	routine := s.state == 0 && state == Connected
	s.state = state
	s.watcher.reporter.report(StateChange{State: state, Endpoint: s.peer, Err: cause}, routine)
}

func (s *stream) run() {
	m := newMonitor(s)
	defer m.close()

	var better *route.Link
	for {
		delay := s.backoff.delay()
		if better != nil {
			delay = 0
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
		s.backoff.failed(time.Since(began))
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
	s.watcher.health.reconnects++
	if moving || s.state != Stalled { // one more failure is no news of a stalled stream
		s.become(Reconnecting, cause)
	}
	s.link = nil
	s.core.Disconnect()
}

func (s *stream) fail(err error) {
	for more := true; more; runtime.Gosched() {
		s.locked(func() { more = s.core.Fail(err, slice) })
	}
}

package keyed

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
)

const (
	defaultMinDelay   = 100 * time.Millisecond
	defaultMaxDelay   = 30 * time.Second
	defaultMaxBacklog = 65536
)

// ErrGaveUp marks the last failure of an event under [Config.Retry]. The error
// that OnError then receives wraps both ErrGaveUp and the handler's error.
var ErrGaveUp = errors.New("keyed: gave up")

// Retry says how an event is tried again after its handler has returned an error
// or panicked. The key's later events wait behind it, and no worker is held.
type Retry struct {
	// MinDelay is the wait after a key's first failure, and doubles with each
	// further one up to MaxDelay. A success resets it. Each wait is shortened at
	// random by up to half. The defaults are 100 ms and 30 s.
	MinDelay, MaxDelay time.Duration

	// MaxAttempts is the most times that one event is handled. The default is
	// no limit.
	MaxAttempts int

	// MaxBacklog is the most events that wait behind failed ones, over all keys.
	// They do not count towards MaxPending, so they never hold up the source.
	// At the bound, a failing key that gets another event makes room: its oldest
	// event gets a last attempt at once. The default is 65,536.
	MaxBacklog int
}

func (r Retry) withDefaults() (*Retry, error) {
	switch {
	case r.MinDelay < 0:
		return nil, fmt.Errorf("keyed: Retry.MinDelay is %v: it must not be negative", r.MinDelay)
	case r.MaxDelay < 0:
		return nil, fmt.Errorf("keyed: Retry.MaxDelay is %v: it must not be negative", r.MaxDelay)
	case r.MaxDelay > 0 && r.MaxDelay < r.MinDelay:
		return nil, fmt.Errorf("keyed: Retry.MaxDelay is %v: it must not be less than MinDelay, %v", r.MaxDelay, r.MinDelay)
	case r.MaxAttempts < 0:
		return nil, fmt.Errorf("keyed: Retry.MaxAttempts is %d: it must not be negative", r.MaxAttempts)
	case r.MaxBacklog < 0:
		return nil, fmt.Errorf("keyed: Retry.MaxBacklog is %d: it must not be negative", r.MaxBacklog)
	}
	r.MaxDelay = cmp.Or(r.MaxDelay, max(defaultMaxDelay, r.MinDelay))
	r.MinDelay = cmp.Or(r.MinDelay, min(defaultMinDelay, r.MaxDelay))
	r.MaxBacklog = cmp.Or(r.MaxBacklog, defaultMaxBacklog)
	return &r, nil
}

// Permanent marks an error that trying again cannot cure. An event whose handler
// returns it is not retried. Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return permanentError{err}
}

type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// A failure is the state of a key from a failed attempt until a successful one.
type failure struct {
	backoff  backoff.Backoff
	attempts int         // failed attempts at the lane's current event
	timer    *time.Timer // runs while the lane is backingOff
}

// judge decides whether a failed attempt is followed by another, and returns the
// error for OnError.
func (d *Dispatcher[E]) judge(l *lane[E]) error {
	if d.cfg.Retry == nil {
		return l.err
	}
	_, permanent := errors.AsType[permanentError](l.err)
	attempts, reason := d.countFailure(l, permanent)
	if l.again = reason == ""; l.again {
		return l.err
	}
	return fmt.Errorf("%w at attempt %d, as %s: %w", ErrGaveUp, attempts, reason, l.err)
}

// countFailure returns the number of the attempt, and the reason to give up, if any.
func (d *Dispatcher[E]) countFailure(l *lane[E], permanent bool) (attempts int, reason string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if l.failure == nil {
		l.failure = &failure{backoff: backoff.Backoff{First: d.cfg.Retry.MinDelay, Limit: d.cfg.Retry.MaxDelay}}
	}
	l.failure.attempts++
	d.moveToBacklog(l)
	d.acceptBlocked()
	switch {
	case permanent:
		reason = "the error is permanent"
	case l.failure.attempts == d.cfg.Retry.MaxAttempts:
		reason = "Retry.MaxAttempts allows no more"
	case l.overflows() && d.cfg.Window == 0 && !closed(d.stopping):
		reason = "Retry.MaxBacklog events are waiting"
	default:
		return l.failure.attempts, ""
	}
	d.stats.GaveUp++
	return l.failure.attempts, reason
}

// backOff keeps the lane's current event, which has failed, for another attempt.
func (d *Dispatcher[E]) backOff(l *lane[E]) {
	d.stats.Retrying++
	if closed(d.stopping) {
		l.phase = abandoned
	} else {
		var timer *time.Timer
		timer = time.AfterFunc(l.failure.backoff.Next(), d.locked(func() {
			if l.phase == backingOff && l.failure.timer == timer { // It may have been stopped too late.
				d.endBackoff(l)
				d.schedule(l)
			}
		}))
		l.phase, l.failure.timer = backingOff, timer
	}
	d.reviewRetry(l)
}

// reviewRetry applies what a key's later events mean for the one that waits to be
// retried. It keeps a waiting key from using any of MaxPending.
func (d *Dispatcher[E]) reviewRetry(l *lane[E]) {
	switch {
	case l.phase == idle || l.phase == running:
	case d.cfg.Window > 0 && l.pending.Len() > 0:
		d.endBackoff(l)
		l.dropCurrent()
		d.stats.Retrying--
		d.stats.Replaced++
		if l.queued { // The new event takes over the turn, and so needs no window.
			d.closeWindow(l)
		}
	case l.overflows():
		d.endBackoff(l)
	}
}

func (d *Dispatcher[E]) endBackoff(l *lane[E]) {
	if l.phase == backingOff {
		l.failure.timer.Stop()
		l.phase = retryDue
	}
}

// overflows reports whether the lane has pending events outside the backlog.
func (l *lane[E]) overflows() bool { return l.pending.Len() > l.backlog }

// backlogRoom returns how many more events the backlog takes from l, which may be nil.
func (d *Dispatcher[E]) backlogRoom(l *lane[E]) int {
	if l == nil || l.failure == nil {
		return 0
	}
	return d.cfg.Retry.MaxBacklog - d.backlog
}

// moveToBacklog takes a failing key's events out of the count of MaxPending.
func (d *Dispatcher[E]) moveToBacklog(l *lane[E]) {
	n := min(l.pending.Len()-l.backlog, d.backlogRoom(l))
	l.backlog += n
	d.backlog += n
	d.pending -= n
}

package scenario

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// No deadline here bounds how long a thing takes, only how long it stands still.
// Time is counted in polls that really ran, so that a slow or suspended machine
// stretches the deadlines with everything else.
const (
	awaitInterval    = 5 * time.Millisecond
	guardInterval    = 100 * time.Millisecond
	progressInterval = 100 * time.Millisecond
)

// A fault is a sentence on something that the client got wrong.
type fault string

func (f fault) Error() string { return string(f) }

// A hang is a client that stood still while writes went on.
type hang struct {
	seen       time.Duration
	goroutines []result.Goroutines
}

func (*hang) Error() string { return "the client hung" }

// guard ends the run with a hang once writes have been acknowledged for the hang
// timeout without any sign of life from the client.
func (r *rig) guard() {
	var signs, written int64
	var silence time.Duration
	r.instruments.repeat(guardInterval, func(time.Duration) error {
		s, w := r.signs.Load(), r.written.Load()
		switch {
		case s != signs || r.faulty.Load():
			silence = 0
		case w != written:
			silence += guardInterval
		}
		signs, written = s, w
		if silence < r.Parameters.HangTimeout.Duration() {
			return nil
		}
		return &hang{seen: r.record.now(), goroutines: watchGoroutines()}
	})
}

// await waits until remaining is no longer positive. If it stops falling for the
// hang timeout, the result is a fault with the given complaint. Without a name for
// the phase, it leaves the progress bar to its caller.
func (r *rig) await(phase string, remaining func() int, complaint func(left int) string) error {
	total := remaining()
	lowest, signs := total, r.signs.Load()
	var still, unproven time.Duration
	var shown time.Time
	for left := total; left > 0; left = remaining() {
		unproven += awaitInterval
		// While the client is wholly silent under writes, it is for guard to judge.
		switch s := r.signs.Load(); {
		case left < lowest:
			lowest, still, unproven = left, 0, 0
		case s != signs || r.writers.running.Load() == 0:
			signs, still, unproven = s, still+unproven, 0
		}
		if still >= r.Parameters.HangTimeout.Duration() {
			return fault(complaint(left))
		}
		if phase != "" && time.Since(shown) >= progressInterval {
			shown = time.Now()
			r.progress(result.Progress{Phase: phaseName(phase, unproven), Done: total - left, Total: total})
		}
		if err := sleep(r.ctx, awaitInterval); err != nil {
			return err
		}
	}
	return context.Cause(r.ctx)
}

func phaseName(phase string, silent time.Duration) string {
	if silent >= time.Second {
		return "silent for " + silent.Truncate(time.Second).String()
	}
	return phase
}

// hold lets the load run for d.
func (r *rig) hold(phase string, d time.Duration) error {
	return r.holdUntil(phase, r.record.now(), d, d)
}

// holdUntil lets the load run until elapsed into a phase that began at from.
func (r *rig) holdUntil(phase string, from, elapsed, length time.Duration) error {
	for done := r.record.now() - from; done < elapsed; done = r.record.now() - from {
		r.progress(result.Progress{Phase: phase, Done: int(done.Milliseconds()), Total: int(length.Milliseconds())})
		if err := sleep(r.ctx, min(progressInterval, elapsed-done)); err != nil {
			return err
		}
	}
	return context.Cause(r.ctx)
}

// forgive turns a fault into a note, for what a real cluster's other clients may cause.
func (r *rig) forgive(err error) error {
	if f, ok := errors.AsType[fault](err); ok && r.ctx.Err() == nil {
		r.note("%s Other clients' watches are in that count, so it does not decide the verdict.", f)
		return nil
	}
	return err
}

func counter(n *atomic.Int64) func() int { return func() int { return int(n.Load()) } }

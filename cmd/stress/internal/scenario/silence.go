package scenario

import (
	"sync/atomic"
	"time"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// healingTime is how long a fault must last before a client is expected to get round it.
const healingTime = 5 * time.Second

// A survival is how far the surviving watch has come, in revisions of its key.
type survival struct {
	written, delivered atomic.Int64
}

// endure lets the load run under a fault that has just begun and ends at until, by
// the run's clock. It records a silence if the client did not get round the fault.
//
// A client is silent if, at the end, the surviving watch still lacks a write of the
// fault's first half. Later writes prove nothing: they may be on their way.
func (r *rig) endure(label string, until time.Duration, hold func(until time.Duration) error) error {
	began, before := r.record.now(), r.survivor.written.Load()
	if err := hold((began + until) / 2); err != nil {
		return err
	}
	owed := r.survivor.written.Load()
	if err := hold(until); err != nil {
		return err
	}
	length := r.record.now() - began
	long := length >= min(healingTime, r.Parameters.HangTimeout.Duration())
	if long && owed > before && r.survivor.delivered.Load() < owed {
		r.run.Silences = append(r.run.Silences, result.Silence{Fault: label, At: result.InMillis(began), Length: result.InMillis(length)})
	}
	return nil
}

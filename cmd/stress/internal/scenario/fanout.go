package scenario

import (
	"sync/atomic"
	"time"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

const fanoutInterval = 50 * time.Millisecond

// fanout makes the next write only when the last has reached every watch, so that
// a slow client or server is measured rather than buried.
func fanout(r *rig) error {
	if err := r.begin(); err != nil {
		return err
	}
	r.kept = r.Parameters.Watches
	key := r.key("fanout")
	var delivered atomic.Int64
	if err := r.open(r.kept, func(int) { r.follow(r.life, key, &delivered) }); err != nil {
		return err
	}
	from, length := r.record.measure(), r.Parameters.Duration.Duration()
	for writes := 1; r.record.now()-from < length; writes++ {
		began := r.record.now()
		if err := r.putStamp(key, began); err != nil {
			return err
		}
		if err := r.holdUntil("fanning out", from, began-from+fanoutInterval, length); err != nil {
			return err
		}
		if err := r.await("", func() int { return writes*r.kept - int(delivered.Load()) }, neverCame); err != nil {
			return err
		}
	}
	r.note("Delivered %s of that key.", result.Count(int(delivered.Load()), "event", "events"))
	return nil
}

package serve

import (
	"runtime"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
)

// Most of the cost of an event that many clients get is in system calls for each, here and in the
// clients. So a stream that has just sent one lets the next gather for a moment, and sends them
// together. The first event after a quiet spell never waits, and neither does one for a few clients.

const (
	// gatherPerClient is the longest wait for each client that got the event, on one core. It is
	// about ten times the cost of a send. The wait begins at a quarter, and doubles while events keep coming.
	gatherPerClient      = 400 * time.Microsecond
	minGather, maxGather = time.Millisecond, 50 * time.Millisecond
)

var cores = time.Duration(runtime.GOMAXPROCS(0))

// gather waits after last has been sent, unless the client is waiting for an answer.
func (c *session) gather(last notice) {
	if last.Kind != delivery.Events || c.progress.timer != nil {
		return
	}
	longest := min(time.Duration(last.Batch.Outlets.Load())*gatherPerClient/cores, maxGather)
	if longest/4 < minGather || c.tab.queued.Load() > 0 {
		return
	}
	wait := min(max(longest/4, 2*c.gathered), longest)
	select {
	case <-time.After(wait):
	case <-c.asked:
	}
	if c.gathered = 0; c.outlet.Waiting() {
		c.gathered = wait
	}
}

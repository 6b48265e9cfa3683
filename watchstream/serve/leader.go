package serve

import (
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
)

// etcd ends a stream that requires a leader when it has none. A client's stream with watches hears that
// from the stream that carries them. One without has no such stream, and goes by the checks of the members.

const leaderPeriod = time.Second

// leaderAlarm fires when it is time to look for a leader. It is nil if the stream need not.
func (c *session) leaderAlarm() <-chan time.Time {
	if !c.requiresLeader || c.progress.live > 0 || c.tab.queued.Load() > 0 {
		return nil
	}
	if c.leaderDue == nil {
		c.leaderDue = time.After(leaderPeriod)
	}
	return c.leaderDue
}

// leaderless reports whether a member is known to have no leader, and no other may have one.
func (s *Server) leaderless() (known bool) {
	for _, m := range s.router.Survey() {
		switch m.Symptom {
		case health.None, health.Behind, health.Defragmenting:
			return false
		case health.Leaderless:
			known = true
		default:
		}
	}
	return known
}

package mirror

import (
	"context"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
)

// beat reads etcd's revision whenever nothing else has been read for a while.
// An open watch is no proof that all is well: it is silent both on a quiet
// prefix and on a dead link, and etcd checks its permission only when it opens.
//
// A beat is one attempt, so a cluster in trouble gets no more of them than a
// healthy one. Unlike a barrier it does not move the copy up to the revision,
// which on some servers takes a pass over the prefix.
func (m *Mirror) beat(ctx context.Context) {
	if m.WaitSynced(ctx) != nil {
		return
	}
	pace := backoff.Backoff{First: m.config.Heartbeat, Limit: 16 * m.config.Heartbeat}
	for quiet := pace.Next(); ctx.Err() == nil; {
		_, lastRead := m.monitor.times()
		if wait := quiet - time.Since(lastRead); wait > 0 {
			backoff.Sleep(ctx, wait)
			continue
		}
		s := m.store.current()
		resp, err := m.remote.attempt(ctx, rangePatience, m.remote.start, m.remote.revisionOnly(s)...)
		if ctx.Err() != nil {
			return
		}
		m.monitor.record(reading, err)
		if err == nil && s.contradiction(resp.Header) != nil {
			_, _ = m.remote.present(s.epoch.ctx, s) // This ends the epoch if further reads agree.
		}
		// With a wrong password each beat costs etcd a login, so those beats slow down.
		if !errors.Is(err, rpctypes.ErrAuthFailed) {
			pace.Reset()
		}
		quiet = pace.Next()
	}
}

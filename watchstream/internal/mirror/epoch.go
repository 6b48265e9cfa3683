package mirror

import (
	"context"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// An epoch is the time from one list to the next. Revisions can be compared
// only within an epoch, because the next may follow a rollback.
type epoch struct {
	// ctx ends when the copy can no longer be continued; its cause says why.
	// Anyone may call end, and the owner then lists again.
	ctx context.Context
	end context.CancelCauseFunc

	clusterID uint64
	// isEtcd is false for servers such as kine, whose headers name no member.
	isEtcd bool

	watch  atomic.Pointer[watch]  // the latest watch; never nil
	wanted atomic.Pointer[target] // the highest revision that a read has needed
}

// A target is a revision that etcd is known to have reached.
type target struct {
	revision int64
	// roundTrip is how long etcd took to say so.
	roundTrip time.Duration
}

func newEpoch(ctx context.Context, r *remote, listed *pb.ResponseHeader, stream string) *epoch {
	e := &epoch{clusterID: listed.GetClusterId(), isEtcd: listed.GetMemberId() != 0}
	e.ctx, e.end = context.WithCancelCause(ctx)
	e.watch.Store(newWatch(e.ctx, r, stream))
	e.wanted.Store(&target{})
	return e
}

func (e *epoch) ended() bool { return e.ctx.Err() != nil }

// contradiction returns an error if a linearizable read, sent after the snapshot
// was made, has a lower revision or another cluster id.
func (s *Snapshot) contradiction(read *pb.ResponseHeader) error {
	return wire.History{ClusterID: s.epoch.clusterID, Revision: s.revision}.Contradiction(wire.HeaderFrom(read))
}

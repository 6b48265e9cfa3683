package failover

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A proxy's clients keep their own revisions and tokens, and come back with them on streams that have no
// history. So the auditor remembers a loss for them. And if the tokens that it had were no longer any good,
// the first client to bring a new one completes the audit.

// lossMemory is how long clients are given to come back. It is not for ever, since the new history has the
// same revisions.
const lossMemory = time.Minute

// loss is a restore that has been proved.
type loss struct {
	proof error
	until time.Time
	// lastStart is the highest revision from which a watch of the lost history could resume, and no watch
	// that follows a new read would start.
	lastStart int64
}

// recordLoss takes the proof that a history which reached seen is lost. mu must be held.
func (a *auditor) recordLoss(seen int64, present *pb.ResponseHeader, proof error) {
	a.loss = loss{proof: proof, until: time.Now().Add(lossMemory), lastStart: min(max(seen, a.unproven)+1, present.GetRevision()-1)}
	a.startAfresh()
}

// LostHistory returns an error that wraps [wire.ErrClusterChanged] if a watch from start may be resuming
// a history that the cluster has lately lost.
func (c *Client) LostHistory(start int64) error {
	m := running(c.key)
	if m == nil {
		return nil
	}
	var l loss
	m.auditor.locked(func() { l = m.auditor.loss })
	if start > 1 && start <= l.lastStart && time.Now().Before(l.until) {
		return l.proof
	}
	return nil
}

// complete tries an audit that has had no answer with the token of s, which has no history.
func (a *auditor) complete(ctx context.Context, c *connection, s *seat) {
	var seen int64
	var b baseline
	a.locked(func() { seen, b = a.unproven, a.baseline })
	reader := witness{seat: s}
	if seen == 0 || !reader.bringsToken() {
		return
	}
	checking, cancel := a.monitor.checkContext(c)
	defer context.AfterFunc(ctx, cancel)()
	defer cancel()
	checking, cancelTimeout := context.WithTimeout(checking, a.monitor.timeout)
	defer cancelTimeout()

	witnesses := a.witnesses()
	var status *pb.StatusResponse
	err := confirm(func() error {
		// No key is known that s may read. But etcd catches up with its leader before it refuses one.
		_, err := reader.read(checking, c)
		if !answered(err) {
			return err
		}
		if status, err = reader.status(checking, c); err != nil {
			return err
		}
		return b.contradiction(status, status.GetHeader().GetRevision())
	})
	var proved bool
	a.locked(func() {
		switch {
		case a.unproven == 0: // another has been quicker
		case errors.Is(err, wire.ErrClusterChanged):
			proved = true
			a.recordLoss(seen, status.GetHeader(), err)
		case answered(err):
			a.startAfresh()
		}
	})
	if proved {
		tell(witnesses, status.GetHeader(), err)
	}
}

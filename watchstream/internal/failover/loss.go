package failover

import (
	"context"
	"errors"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A proxy's clients keep their own revisions and tokens, and come back with them on streams that have no
// history. So the auditor remembers a loss for them. And if the tokens that it had were no longer any good,
// the first client to bring a new one completes the audit.

// lossMemory is how long clients are given to come back. It is not for ever, since the new history has the
// same revisions.
const lossMemory = 30 * time.Second

// loss is a restore that has been proved.
type loss struct {
	proof error
	until time.Time
	// The snapshot had all revisions up to kept. A watch of the lost history resumes below firstSafe, unless
	// a watch that follows a new read could start there too.
	kept, firstSafe int64
}

// recordLoss takes the proof that a history which reached seen is lost. status is nil if etcd gave none.
// mu must be held.
func (a *auditor) recordLoss(seen, present int64, status *pb.StatusResponse, proof error) {
	a.loss = loss{
		proof: proof, until: time.Now().Add(lossMemory),
		kept:      max(0, status.GetHeader().GetRevision()-indexOf(status)), // each revision since has taken an entry
		firstSafe: min(max(seen, a.unproven)+2, present),
	}
	a.startAfresh()
}

// LostHistory returns the proof of a recent restore if a watch from start may be resuming the history that
// was lost, and then also the next revision of which that is not so.
func (c *Client) LostHistory(start int64) (firstSafe int64, proof error) {
	m := running(c.key)
	if m == nil {
		return 0, nil
	}
	var l loss
	m.auditor.locked(func() { l = m.auditor.loss })
	if start <= l.kept+1 || start >= l.firstSafe || time.Now().After(l.until) {
		return 0, nil
	}
	return l.firstSafe, l.proof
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
		read, err := reader.read(checking, c)
		if err != nil && !errors.Is(rpctypes.Error(err), rpctypes.ErrPermissionDenied) {
			return err
		}
		if status, err = reader.status(checking, c); err != nil || (read != nil && !sameMember(status.GetHeader(), read)) {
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
			a.recordLoss(seen, status.GetHeader().GetRevision(), status, err)
		case answered(err):
			a.startAfresh()
		}
	})
	if proved {
		tell(witnesses, status.GetHeader(), err)
	}
}

package health

import (
	"fmt"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// ErrClusterChanged is wrapped by every error that [History] gives.
var ErrClusterChanged = wire.ErrClusterChanged

// Witnesses is how many quorum reads in a row must contradict a [History] to prove it
// wrong. One is not enough, because some releases of etcd can serve a stale one.
const Witnesses = 2

// History identifies the timeline that a stream's revisions belong to: a cluster id, and the
// highest revision seen from that cluster. The zero value has seen nothing.
type History struct {
	ClusterID uint64
	Revision  int64
}

// Observe records a response header. It returns an error if the header is from another cluster. A
// low revision is no error, since the member may lag.
func (h *History) Observe(clusterID uint64, revision int64) error {
	switch {
	case clusterID == 0: // a proxy made this header up, so its revision means nothing
	case h.ClusterID != 0 && h.ClusterID != clusterID:
		return h.Contradiction(clusterID, revision)
	default:
		h.ClusterID, h.Revision = clusterID, max(h.Revision, revision)
	}
	return nil
}

// Contradiction returns an error if the header of a quorum read has another cluster id or a lower
// revision than h. The read must have begun after h was recorded.
func (h History) Contradiction(clusterID uint64, revision int64) error {
	switch {
	case clusterID != h.ClusterID:
		return fmt.Errorf("%w: its id was %x and is now %x", ErrClusterChanged, h.ClusterID, clusterID)
	case revision < h.Revision:
		return fmt.Errorf("%w: it was at revision %d and is now at %d", ErrClusterChanged, h.Revision, revision)
	default:
		return nil
	}
}

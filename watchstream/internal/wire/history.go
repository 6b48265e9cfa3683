package wire

import (
	"errors"
	"fmt"
	"hash/maphash"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// ErrClusterChanged is wrapped by every error that says that a [History] is lost.
var ErrClusterChanged = errors.New("watchstream: the cluster was rolled back or replaced")

// LostHistory returns the error whose text a proxy has given as the reason for ending a watch, if that
// wraps [ErrClusterChanged], and otherwise nil.
func LostHistory(reason string) error {
	if detail, ok := strings.CutPrefix(reason, ErrClusterChanged.Error()); ok {
		return fmt.Errorf("%w%s", ErrClusterChanged, detail)
	}
	return nil
}

// History identifies the timeline that revisions belong to. The zero value has seen nothing.
type History struct {
	ClusterID uint64
	// Revision is the highest that the cluster has shown.
	Revision int64
	// LastEvent is the latest event that it has sent to a watch without a filter, or has the Revision 0.
	LastEvent Fingerprint
}

// Observe records a response's header. It returns an error if that is from another cluster. A low
// revision is no error, since the member may lag.
func (h *History) Observe(header Header) error {
	switch {
	case header.ClusterID == 0: // a proxy made this header up, so its revision means nothing
	case h.ClusterID != 0 && h.ClusterID != header.ClusterID:
		return h.replacedBy(header.ClusterID)
	default:
		h.ClusterID, h.Revision = header.ClusterID, max(h.Revision, header.Revision)
	}
	return nil
}

// Witnesses is how many quorum reads in a row must contradict a [History] to prove that it is lost. One
// is not enough, because some releases of etcd can serve a stale read.
const Witnesses = 2

// Contradiction returns an error if the header of a quorum read has another cluster id or a lower
// revision than h. The read must have begun after h was recorded.
func (h History) Contradiction(read Header) error {
	switch {
	case read.ClusterID != h.ClusterID:
		return h.replacedBy(read.ClusterID)
	case read.Revision < h.Revision:
		return fmt.Errorf("%w: it was at revision %d and is now at %d", ErrClusterChanged, h.Revision, read.Revision)
	default:
		return nil
	}
}

func (h History) replacedBy(clusterID uint64) error {
	return fmt.Errorf("%w: its id was %x and is now %x", ErrClusterChanged, h.ClusterID, clusterID)
}

// Fingerprint is enough of an event to tell whether the store still agrees with it.
type Fingerprint struct {
	Key      string
	Revision int64
	deleted  bool
	version  int64
	value    uint64
}

var valueSeed = maphash.MakeSeed()

// FingerprintOf returns the fingerprint of ev, which must be the last event of its key in its revision.
func FingerprintOf(ev *mvccpb.Event) Fingerprint {
	return Fingerprint{
		Key: string(ev.Kv.Key), Revision: ev.Kv.ModRevision,
		deleted: ev.Type == clientv3.EventTypeDelete, version: ev.Kv.Version, value: maphash.Bytes(valueSeed, ev.Kv.Value),
	}
}

// Matches reports whether kvs, the result of reading Key at Revision, is what the event left there.
func (f Fingerprint) Matches(kvs []*mvccpb.KeyValue) bool {
	if f.deleted || len(kvs) == 0 {
		return f.deleted && len(kvs) == 0
	}
	return f == FingerprintOf(&mvccpb.Event{Type: clientv3.EventTypePut, Kv: kvs[0]})
}

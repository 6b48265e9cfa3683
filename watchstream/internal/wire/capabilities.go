package wire

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Capabilities is all that differs between the servers that a watch stream may lead to. With the zero
// value, nothing is relied on.
type Capabilities struct {
	// OrderedCreates is set if the server answers creates in order and takes the ids that we choose.
	// Otherwise only one create may be in flight.
	OrderedCreates bool
	// TrueRevisions is set if every header has the member's own revision, and a periodic progress notice
	// follows its watcher's events.
	TrueRevisions bool
	// TrustedProgress is set if the answer to a progress request follows all events up to its revision.
	// Elsewhere it may overtake them.
	TrustedProgress bool
	// Barriers is set if a create that repeats a watcher's id is refused, after the permission has been
	// checked, and leaves that watcher alone.
	Barriers bool
	// KeepsCompactedDelete is set unless a watcher that starts at the very revision that was compacted
	// can miss a delete there.
	KeepsCompactedDelete bool
	// QuietProbes is set if the server is known not to log a line for every probe.
	QuietProbes bool
}

// CapabilitiesOf tells servers apart by their answer to a probe.
func CapabilitiesOf(answer *pb.WatchResponse) Capabilities {
	if !Refused(answer) || answer.GetHeader().GetMemberId() == 0 {
		// grpc-proxy, kine or the like. Which of them it is shows only later: see LogsProbes and SkipsHistory.
		return Capabilities{KeepsCompactedDelete: true}
	}
	return CapabilitiesOfEtcd(answer.CancelReason)
}

// CapabilitiesOfEtcd tells releases of etcd apart by the reason for which they refuse a probe.
func CapabilitiesOfEtcd(reason string) Capabilities {
	switch reason {
	case rpctypes.ErrCompacted.Error():
		// etcd 3.4.38, 3.5.24, 3.6.6 or later.
		return Capabilities{
			OrderedCreates: true, TrueRevisions: true, TrustedProgress: true, Barriers: true,
			KeepsCompactedDelete: true, QuietProbes: true,
		}
	default:
		// Older etcd reads the token before it looks at the range, and logs one that has expired.
		return Capabilities{OrderedCreates: true, TrueRevisions: true, QuietProbes: reason == emptyRangeReason}
	}
}

// LogsProbes reports whether the server logs a line for every probe. Older etcd does once the token has
// expired. So does kine, which differs from grpc-proxy in that it never gives a cluster id.
func (c Capabilities) LogsProbes(seen History) bool {
	return !c.QuietProbes && (c.TrueRevisions || seen.ClusterID == 0)
}

// SkipsHistory reports whether events with that header come through grpc-proxy, which may skip all of a
// catch-up but its first batch. It passes etcd's member id on, where kine has none.
func (c Capabilities) SkipsHistory(events Header) bool {
	return !c.TrueRevisions && events.MemberID != 0
}

const emptyRangeReason = "mvcc: watcher range is empty"

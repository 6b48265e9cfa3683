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
	// QuietProbes is set unless the server logs a line for every probe.
	QuietProbes bool
}

// CapabilitiesOf tells servers apart by their answer to a probe.
func CapabilitiesOf(answer *pb.WatchResponse) Capabilities {
	switch {
	case !Refused(answer) || answer.GetHeader().GetMemberId() == 0:
		// grpc-proxy, kine or the like. Which of them it is shows only later: see Logs and MaySkip.
		return Capabilities{KeepsCompactedDelete: true}
	case answer.CancelReason == rpctypes.ErrCompacted.Error():
		// etcd 3.4.38, 3.5.24, 3.6.6 or later.
		return Capabilities{
			OrderedCreates: true, TrueRevisions: true, TrustedProgress: true, Barriers: true,
			KeepsCompactedDelete: true, QuietProbes: true,
		}
	default:
		// Older etcd reads the token before it looks at the range, and logs one that has expired.
		return Capabilities{OrderedCreates: true, TrueRevisions: true, QuietProbes: answer.CancelReason == emptyRangeReason}
	}
}

const emptyRangeReason = "mvcc: watcher range is empty"

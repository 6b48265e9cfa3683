package wire

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
)

// Dialect is what the other end of a connection can be relied on for. Each is
// good for all that the one before it is.
type Dialect uint8

const (
	// Unknown is a connection that has not answered its first probe.
	Unknown Dialect = iota
	// Foreign is grpc-proxy, kine or the like. It chooses the ids and may answer
	// creates in any order, so only one is in flight.
	Foreign
	// OldEtcd takes our ids and answers creates in order. Its answer to a progress
	// request may overtake events.
	OldEtcd
	// Etcd is 3.4.38, 3.5.24, 3.6.6 or later. Its progress is honest.
	Etcd
)

const probeKey = "watchstream-probe"

// Probe returns a create that every server refuses, and that only costs it the
// answer. The id is 0, or one that no watch of the stream has: old releases mute
// the watch with the id of a create that they refuse.
func Probe(id int64) Request {
	return Request{Kind: Create, ID: id, Start: -1, Spec: Spec{Key: probeKey, End: probeKey}}
}

// DialectOf tells servers apart by their answer to a probe.
func DialectOf(answer *pb.WatchResponse) Dialect {
	switch {
	case !Refused(answer) || answer.GetHeader().GetMemberId() == 0:
		return Foreign
	case answer.CancelReason == rpctypes.ErrCompacted.Error():
		return Etcd
	default:
		return OldEtcd
	}
}

// Refused reports whether r is the refusal of a create.
func Refused(r *pb.WatchResponse) bool {
	return r.Created && (r.Canceled || r.WatchId == NoID)
}

// ProbeMetAuth reports whether an old etcd refused a probe for its token or its permissions,
// and not for its empty range. If the token has expired, the server has logged it.
func ProbeMetAuth(answer *pb.WatchResponse) bool {
	return answer.CancelReason != "mvcc: watcher range is empty"
}

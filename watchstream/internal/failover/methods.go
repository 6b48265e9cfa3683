package failover

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
)

const (
	rangeMethod       = "/etcdserverpb.KV/Range"
	rangeStreamMethod = "/etcdserverpb.KV/RangeStream"
	txnMethod         = "/etcdserverpb.KV/Txn"
	watchMethod       = "/etcdserverpb.Watch/Watch"
	keepAliveMethod   = "/etcdserverpb.Lease/LeaseKeepAlive"
	loginMethod       = "/etcdserverpb.Auth/Authenticate"
	statusMethod      = "/etcdserverpb.Maintenance/Status"
)

var bothWays = &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}

// repeatable reports whether a unary call is known to be safe to send twice. A write that was sent twice
// could be applied over newer data, and a lock could be held by a caller who does not know it.
func repeatable(method string, request any, c codec) bool {
	switch method {
	case rangeMethod, loginMethod, "/etcdserverpb.Lease/LeaseTimeToLive", "/etcdserverpb.Lease/LeaseLeases",
		"/etcdserverpb.Cluster/MemberList", "/v3electionpb.Election/Leader":
		return true
	case txnMethod:
		txn := new(pb.TxnRequest)
		return c.convert(request, txn) == nil && readOnly(txn)
	default:
		return false
	}
}

// readOnly reports whether txn only reads, in both branches and in all nested transactions.
func readOnly(txn *pb.TxnRequest) bool {
	return !slices.ContainsFunc(txn.GetSuccess(), mayWrite) && !slices.ContainsFunc(txn.GetFailure(), mayWrite)
}

func mayWrite(op *pb.RequestOp) bool {
	if nested := op.GetRequestTxn(); nested != nil {
		return !readOnly(nested)
	}
	return op.GetRequestRange() == nil
}

// codec is the one that a call uses. The proxy's messages are bytes, which only its codec understands.
type codec struct{ encoding.CodecV2 }

func codecOf(opts []grpc.CallOption) codec {
	c := codec{clientcompat.Codec}
	for _, opt := range opts {
		if forced, ok := opt.(grpc.ForceCodecV2CallOption); ok {
			c.CodecV2 = forced.CodecV2
		}
	}
	return c
}

// convert copies a message into another, which may be of another type.
func (c codec) convert(from, to any) error {
	data, err := c.Marshal(from)
	if err != nil {
		return err
	}
	defer data.Free()
	return c.Unmarshal(data, to)
}

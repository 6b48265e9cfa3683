package failover

import (
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

func TestOnlyATxnThatCannotWriteIsRepeatable(t *testing.T) {
	get := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: &pb.RangeRequest{Key: []byte("k")}}}
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: &pb.PutRequest{Key: []byte("k")}}}
	del := &pb.RequestOp{Request: &pb.RequestOp_RequestDeleteRange{RequestDeleteRange: &pb.DeleteRangeRequest{Key: []byte("k")}}}
	nested := func(op *pb.RequestOp) *pb.RequestOp {
		return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: &pb.TxnRequest{Failure: []*pb.RequestOp{op}}}}
	}
	for op, want := range map[*pb.RequestOp]bool{get: true, nested(get): true, put: false, del: false, nested(put): false, {}: false} {
		ops := []*pb.RequestOp{get, op}
		require.Equal(t, want, repeatable(txnMethod, &pb.TxnRequest{Success: ops}, codecOf(nil)), "%v", op)
		require.Equal(t, want, repeatable(txnMethod, &pb.TxnRequest{Failure: ops}, codecOf(nil)), "%v", op)
	}
	require.False(t, repeatable(txnMethod, "not a message", codecOf(nil)))
	require.False(t, repeatable("/v3lockpb.Lock/Lock", nil, codecOf(nil)))
}

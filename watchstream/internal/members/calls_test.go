package members

import (
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

func TestATxnIsReadOnlyIfNothingInItWritesAtAnyDepth(t *testing.T) {
	get := &pb.RequestOp{Request: &pb.RequestOp_RequestRange{RequestRange: new(pb.RangeRequest)}}
	put := &pb.RequestOp{Request: &pb.RequestOp_RequestPut{RequestPut: new(pb.PutRequest)}}
	txn := func(success, failure *pb.RequestOp) *pb.RequestOp {
		nested := &pb.TxnRequest{Success: []*pb.RequestOp{success}, Failure: []*pb.RequestOp{failure}}
		return &pb.RequestOp{Request: &pb.RequestOp_RequestTxn{RequestTxn: nested}}
	}
	require.True(t, readOnly(txn(get, txn(get, get)).GetRequestTxn()))
	require.False(t, readOnly(txn(get, txn(put, get)).GetRequestTxn()))
	require.False(t, readOnly(txn(txn(get, txn(get, put)), get).GetRequestTxn()))
	require.False(t, readOnly(txn(get, new(pb.RequestOp)).GetRequestTxn()), "an operation that we do not know")
}

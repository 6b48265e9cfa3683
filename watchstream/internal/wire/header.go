package wire

import pb "go.etcd.io/etcd/api/v3/etcdserverpb"

// Header is a response header, as a value under every version of etcd's API.
type Header struct {
	ClusterID, MemberID, RaftTerm uint64
	Revision                      int64
}

// HeaderOf returns the header of r, which is zero if r has none.
func HeaderOf(r *pb.WatchResponse) Header { return HeaderFrom(r.GetHeader()) }

// HeaderFrom converts the header of any response. It may be nil.
func HeaderFrom(h *pb.ResponseHeader) Header {
	return Header{
		ClusterID: h.GetClusterId(),
		MemberID:  h.GetMemberId(),
		RaftTerm:  h.GetRaftTerm(),
		Revision:  h.GetRevision(),
	}
}

// At returns h with another revision.
func (h Header) At(revision int64) Header {
	h.Revision = revision
	return h
}

// Package wire is what the two ends of a watch stream say to each other: the requests,
// the probe, what each kind of server supports, and every match on an error's text.
package wire

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// NoID is the id of a response that is for no one watch.
const NoID = clientv3.InvalidWatchID

// Spec is what the server is asked to watch. Watches with equal specs are twins.
type Spec struct {
	Key, End string

	PrevKV, Fragment, ProgressNotify, FilterPut, FilterDelete bool
}

// Kind is the kind of a [Request].
type Kind uint8

// The kinds of request that the protocol has.
const (
	Create Kind = iota
	Cancel
	Progress
)

// Request is one message for the server.
type Request struct {
	Kind Kind
	// ID is for Create and Cancel.
	ID int64
	// Start and Spec are for Create.
	Start int64
	Spec  Spec
}

// CreateOverhead is the most that a create's encoding adds to its key and range end.
const CreateOverhead = 50

// Proto builds the message. It is a new one each time, because a server in this
// process edits what it is sent.
func (r Request) Proto() *pb.WatchRequest {
	switch r.Kind {
	case Cancel:
		return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_CancelRequest{
			CancelRequest: &pb.WatchCancelRequest{WatchId: r.ID},
		}}
	case Progress:
		return &pb.WatchRequest{RequestUnion: &pb.WatchRequest_ProgressRequest{
			ProgressRequest: &pb.WatchProgressRequest{},
		}}
	default:
		return r.create()
	}
}

// create makes its three structs in one allocation, as opening is bound by the CPU.
func (r Request) create() *pb.WatchRequest {
	m := new(struct {
		request pb.WatchRequest
		union   pb.WatchRequest_CreateRequest
		create  pb.WatchCreateRequest
	})
	c := &m.create
	m.request.RequestUnion, m.union.CreateRequest = &m.union, c

	c.WatchId, c.StartRevision = r.ID, r.Start
	c.Key, c.RangeEnd = []byte(r.Spec.Key), []byte(r.Spec.End)
	c.PrevKv, c.Fragment, c.ProgressNotify = r.Spec.PrevKV, r.Spec.Fragment, r.Spec.ProgressNotify
	if r.Spec.FilterPut {
		c.Filters = append(c.Filters, pb.WatchCreateRequest_NOPUT)
	}
	if r.Spec.FilterDelete {
		c.Filters = append(c.Filters, pb.WatchCreateRequest_NODELETE)
	}
	return &m.request
}

// OnlyKey returns the end of the range that holds key alone. Reading that is no different
// to etcd, but a leasing KV passes it on, where it would answer a read of the key from its
// cache with an old revision, and write a key in order to do so.
func OnlyKey(key string) string { return key + "\x00" }

// Size returns the bytes of the keys and values in events.
func Size(events ...*mvccpb.Event) (size int) {
	for _, ev := range events {
		size += len(ev.Kv.Key) + len(ev.Kv.Value)
		if prev := ev.PrevKv; prev != nil {
			size += len(prev.Key) + len(prev.Value)
		}
	}
	return size
}

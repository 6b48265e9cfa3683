package serve

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// maxResponse is the size at which events are split between responses. A batch may be a catch-up
	// that the client would never have needed, and many clients take no message over 4 MiB.
	maxResponse = 256 << 10
	// eventOverhead is the most that an event's encoding adds to its keys and values.
	eventOverhead = 128
)

// response makes its two structs in one allocation.
func response(h wire.Header, id int64) *pb.WatchResponse {
	m := new(struct {
		response pb.WatchResponse
		header   pb.ResponseHeader
	})
	m.header.ClusterId, m.header.MemberId, m.header.RaftTerm, m.header.Revision = h.ClusterID, h.MemberID, h.RaftTerm, h.Revision
	m.response.Header, m.response.WatchId = &m.header, id
	return &m.response
}

// sendEvents sends b.Events[from:]. If there are none, that is a progress notice.
func (c *session) sendEvents(w *watch, b *batch.Batch, from int) error {
	events := b.Events[from:]
	if len(events) == 0 {
		return c.sendProgress(w, b.Header)
	}
	w.resume = events[len(events)-1].Kv.ModRevision + 1
	if b.NoPrevKV {
		events = withoutPrevious(events)
	}
	for len(events) > 0 {
		n := extent(events, w.fragment)
		last := events[n-1].Kv.ModRevision
		midRevision := n < len(events) && events[n].Kv.ModRevision == last
		r := response(b.Header.At(last), w.id)
		r.Events, r.Fragment, events = events[:n:n], midRevision, events[n:]
		if err := c.sendResponse(r); err != nil {
			return err
		}
	}
	return nil
}

// extent returns how many of events go in the next response: the whole revisions that fit. If not
// even one does, it is a fragment of that revision, or all of it for a watch that takes no fragments.
func extent(events []*mvccpb.Event, fragment bool) int {
	fit, size := 1, wire.Size(events[0])+eventOverhead
	for ; fit < len(events); fit++ {
		if size += wire.Size(events[fit]) + eventOverhead; size > maxResponse {
			break
		}
	}
	if fit == len(events) {
		return fit
	}
	cut := events[fit].Kv.ModRevision
	switch whole := batch.FirstAfter(events, cut-1); {
	case whole > 0:
		return whole
	case fragment:
		return fit
	default:
		return batch.FirstAfter(events, cut)
	}
}

// withoutPrevious leaves events as they are, since other watches have them too.
func withoutPrevious(events []*mvccpb.Event) []*mvccpb.Event {
	if !slices.ContainsFunc(events, func(ev *mvccpb.Event) bool { return ev.PrevKv != nil }) {
		return events
	}
	bare := make([]*mvccpb.Event, len(events))
	for i, ev := range events {
		bare[i] = &mvccpb.Event{Type: ev.Type, Kv: ev.Kv}
	}
	return bare
}

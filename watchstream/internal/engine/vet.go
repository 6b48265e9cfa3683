package engine

import (
	"bytes"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// wellFormed reports whether events are complete and follow held in order.
func wellFormed(held, events []*mvccpb.Event) bool {
	last := int64(1)
	if len(held) > 0 {
		last = held[len(held)-1].Kv.ModRevision
	}
	for _, ev := range events {
		if ev == nil || ev.Kv == nil || ev.Kv.ModRevision < last {
			return false
		}
		last = ev.Kv.ModRevision
	}
	return true
}

// vet looks for the first event that may not be delivered. It returns the whole revisions before that
// event, and why src fails there. If there is no such event, it returns them all.
func (s *Stream) vet(src *source, events []*mvccpb.Event, h wire.Header) ([]*mvccpb.Event, Ending) {
	f, limit := src.feed, s.engine.config.MaxEventSize
	checksPrevKV := !src.synced && f.needsPrevKV() && s.engine.timeline.ClusterID != 0
	if limit == 0 && !checksPrevKV {
		return events, Ending{}
	}
	for i, ev := range events {
		why, revision := Ending{Header: h.At(0)}, ev.Kv.ModRevision
		switch size := wire.Size(ev); {
		case revision <= f.cursor:
			continue
		case limit > 0 && size > limit:
			why.Err = wire.EventTooLarge(size, limit)
		case checksPrevKV && revision <= src.createdAt && lostPrevKV(&f.spec, ev, events[:i]):
			why.CompactRevision = revision
		default:
			continue
		}
		return events[:batch.FirstAfter(events, revision-1)], why
	}
	return events, Ending{}
}

// needsPrevKV reports whether an event of f that has lost its previous value must not be passed on.
//
// etcd silently leaves out a previous value that it has compacted. After a reconnect the stock client
// gets such an event too. But it never pauses or moves, and there it would have had the value.
func (f *feed) needsPrevKV() bool {
	return f.spec.PrevKV && (f.placement == refill || f.sources[1] != nil)
}

// lostPrevKV reports whether ev proves that its previous value was compacted. earlier is the events
// before it, which include all of its own revision.
//
// etcd reads the previous value at the revision before the event. So there is none either if the key
// was created in the event's own revision, which nested transactions allow even for a delete.
func lostPrevKV(spec *wire.Spec, ev *mvccpb.Event, earlier []*mvccpb.Event) bool {
	switch {
	case ev.PrevKv != nil:
		return false
	case ev.Type == clientv3.EventTypePut:
		return ev.Kv.CreateRevision != ev.Kv.ModRevision
	case spec.FilterPut: // the put that created the key would not be among the events: see [Stream.startRevision]
		return false
	}
	for _, other := range slices.Backward(earlier) {
		if other.Kv.ModRevision != ev.Kv.ModRevision {
			break
		}
		if bytes.Equal(other.Kv.Key, ev.Kv.Key) {
			return false
		}
	}
	return true
}

// maySkip reports whether what src has just brought may be only the first batch of a catch-up through
// grpc-proxy. The proxy takes the revision in that batch's header as its position. If another client
// watches the same range, the proxy then silently skips the rest of the catch-up. A new source avoids that.
//
// The sign is a header that is ahead of the last event, but writes to other keys cause that too. Near
// the present, only another client's catch-up can cut a batch short, so there the restarts stop after
// a few in a row. from is the cursor of src before the batch.
func (s *Stream) maySkip(src *source, from int64, h wire.Header) bool {
	const revisionsPerBatch, maxRestarts = 1000, 3
	f := src.feed
	if !s.server.SkipsHistory(h) || h.Revision == src.cursor {
		f.restarts = 0
		return false
	}
	f.restarts = min(f.restarts+1, maxRestarts+1)
	if src.fromPresent || h.Revision-from > revisionsPerBatch {
		f.restarts = 0
	}
	return f.restarts <= maxRestarts
}

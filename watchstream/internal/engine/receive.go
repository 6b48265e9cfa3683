package engine

import (
	"bytes"
	"math"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Receive takes the next response of the gRPC stream. It keeps the events but never
// edits them, and ignores a response that is for no known watch.
func (s *Stream) Receive(r *pb.WatchResponse) {
	if s.over() || r == nil {
		return
	}
	if len(r.Events) > 0 {
		s.conn.events++
	}
	if h := wire.HeaderOf(r); s.observe(h) {
		if s.dispatch(r, h); s.conn.checkpointDue() {
			s.checkpoint(h)
		}
	}
	s.engine.flush()
}

func (s *Stream) dispatch(r *pb.WatchResponse, h wire.Header) {
	if r.Created {
		s.answered(r, h)
		return
	}
	ends := r.Canceled || r.CompactRevision != 0
	if r.WatchId == wire.NoID && !ends && len(r.Events) == 0 {
		s.streamProgress(h)
		return
	}
	switch f := s.conn.byID.Get(r.WatchId); {
	case f == nil:
	case ends:
		s.cancelled(f, r, h)
	case f.state != live:
		if f.sweep == sweeping {
			f.sweep = needsSweep
		}
	case len(r.Events) > 0 || r.Fragment || s.conn.fragments[f.id] != nil:
		s.events(f, r, h)
	default:
		s.feedProgress(f, h)
	}
}

// cancelled takes the response with which the server ends f.
func (s *Stream) cancelled(f *feed, r *pb.WatchResponse, h wire.Header) {
	s.conn.byID.Delete(r.WatchId)
	if f.state != live {
		s.sweep(f)
		return
	}
	s.unlist(f)
	if r.CompactRevision == 0 {
		s.engine.endAll(f, cancellation(h, r.CancelReason))
		return
	}
	// etcd keeps a compacted watch, and answers no progress request, until it is cancelled.
	s.queue.Cancel(f.id)
	// Only subscribers that needed a compacted revision end. A twin that is further on may have lost
	// nothing.
	lost := max(f.from, r.CompactRevision-2)
	s.endUpTo(f, lost, Ending{Header: h.At(0), CompactRevision: r.CompactRevision, Reason: r.CancelReason})
}

// endUpTo ends the subscribers of f, which is gone, whose position is at or below lost. The others
// begin again.
func (s *Stream) endUpTo(f *feed, lost int64, ending Ending) {
	s.engine.unload(f)
	lowest := int64(math.MaxInt64)
	for sub := range paced(s, f.subscribers.All()) {
		if at := sub.position(); at <= lost {
			s.engine.end(sub, ending)
		} else {
			lowest = min(lowest, at)
		}
	}
	f.cursor = lowest
	s.engine.requeue(f, displaced)
}

func (s *Stream) events(f *feed, r *pb.WatchResponse, h wire.Header) {
	held := s.conn.fragments[f.id]
	if !wellFormed(held, r.Events) {
		s.cancel(f)
		s.engine.endAll(f, Ending{Header: h.At(0), Err: errMalformed})
		return
	}
	events := r.Events
	if held != nil || r.Fragment {
		events = s.reassemble(f, append(held, r.Events...), r.Fragment)
	}
	if len(events) > 0 {
		s.accept(f, events, h)
	}
}

// accept delivers whole revisions that follow the cursor of the live feed f with no gap.
func (s *Stream) accept(f *feed, events []*mvccpb.Event, h wire.Header) {
	good, ending := s.vet(f, events, h)
	if len(good) > 0 {
		s.deliver(f, good, h)
	}
	switch {
	case f.state != live || s.over():
	case len(good) < len(events):
		s.cancel(f)
		s.endUpTo(f, events[len(good)].Kv.ModRevision-1, ending)
	case s.proxyMaySkip(f, events, h):
		s.cancel(f)
		s.engine.requeue(f, displaced)
	default:
		s.settle(f)
	}
	s.delivering = nil
}

// vet looks for the first event that may not be delivered. It returns the whole revisions before that
// event, and the ending that it causes. If there is no such event, it returns them all.
func (s *Stream) vet(f *feed, events []*mvccpb.Event, h wire.Header) ([]*mvccpb.Event, Ending) {
	limit := s.engine.config.MaxEventSize
	// etcd silently leaves out a previous value that it has compacted. After a reconnect the stock
	// client gets such an event too, so it is passed on. But the stock client never pauses, and would
	// have had the value. So after a pause the watch ends, or its caller would lose that unawares.
	needsPrev := f.spec.PrevKV && f.catchingUp() && s.engine.history.ClusterID != 0
	if limit == 0 && !needsPrev {
		return events, Ending{}
	}
	for i, ev := range events {
		ending, revision := Ending{Header: h.At(0)}, ev.Kv.ModRevision
		switch size := wire.Size(ev); {
		case revision <= f.cursor:
			continue
		case limit > 0 && size > limit:
			ending.Err = wire.EventTooLarge(size, limit)
		case needsPrev && revision <= f.createdAt && lostPrevKV(&f.spec, ev, events[:i]):
			ending.CompactRevision = revision
		default:
			continue
		}
		return events[:batch.FirstAfter(events, revision-1)], ending
	}
	return events, Ending{}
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
	case spec.FilterPut: // the put that created the key would not be among the events: see Stream.start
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

// proxyMaySkip reports whether events may be only the first batch of a catch-up through grpc-proxy.
// The proxy takes the revision in that batch's header as its position. If another client watches the
// same range, the proxy then silently skips the rest of the catch-up. Creating the watch again from
// its cursor avoids that.
//
// The sign is a header that is ahead of the last event, but writes to other keys cause that too. Near
// the present, only another client's catch-up can cut a batch short, so there the restarts stop after
// a few in a row.
func (s *Stream) proxyMaySkip(f *feed, events []*mvccpb.Event, h wire.Header) bool {
	const revisionsPerBatch, maxRestarts = 1000, 3
	viaProxy := s.conn.dialect == wire.Foreign && h.MemberID != 0
	if !viaProxy || h.Revision == events[len(events)-1].Kv.ModRevision {
		f.restarts = 0
		return false
	}
	if f.restarts++; f.from == now || h.Revision-f.from > revisionsPerBatch {
		f.restarts = 0
	}
	return f.restarts <= maxRestarts
}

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

// reassemble returns the events of a fragmented response that can be delivered, and
// holds the rest. Callers who asked for fragments get the response whole, as from the
// stock client. A refill is delivered revision by revision, so that it can pause again.
func (s *Stream) reassemble(f *feed, events []*mvccpb.Event, more bool) []*mvccpb.Event {
	if !more || len(events) == 0 {
		delete(s.conn.fragments, f.id)
		return events
	}
	if s.conn.fragments == nil {
		s.conn.fragments = make(map[int64][]*mvccpb.Event)
	}
	whole := 0
	if !f.spec.Fragment || f.catchingUp() {
		whole = batch.FirstAfter(events, events[len(events)-1].Kv.ModRevision-1)
	}
	if whole == 0 {
		s.conn.fragments[f.id] = events
		return nil
	}
	s.conn.fragments[f.id] = slices.Clone(events[whole:])
	return events[:whole]
}

func (s *Stream) deliver(f *feed, events []*mvccpb.Event, h wire.Header) {
	// The header of a catch-up batch has the store's revision, which may be far ahead.
	last := events[len(events)-1].Kv.ModRevision
	b := &batch.Batch{Header: h.At(last), Events: events}
	s.delivering, f.sweep = f, needsSweep
	if f.hasRiders() {
		s.deliverToRiders(f, b)
	}
	s.offerAll(f, b)
	f.cursor = max(f.cursor, last)
	s.engine.freeSlot(f)
}

func (s *Stream) offerAll(f *feed, b *batch.Batch) {
	s.walk(f, func(sub *Subscriber) {
		if !sub.offer(b) {
			s.engine.pause(sub, b)
		}
	})
}

package engine

import (
	"slices"
	"sort"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Receive takes the next response of the gRPC stream. It neither keeps nor edits it,
// and ignores one that is for no known watch.
func (s *Stream) Receive(r *pb.WatchResponse) {
	if s.stopped || r == nil {
		return
	}
	s.conn.responses++
	if h := wire.HeaderOf(r); s.observe(h) {
		s.dispatch(r, h)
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
	case len(r.Events) > 0 || r.Fragment || s.conn.fragments[f.id] != nil:
		s.events(f, r, h)
	default:
		s.feedProgress(f, h)
	}
}

// cancelled takes the server's last word on f.
func (s *Stream) cancelled(f *feed, r *pb.WatchResponse, h wire.Header) {
	s.conn.byID.Delete(f.id)
	if f.state != live {
		return
	}
	s.unlist(f)
	if r.CompactRevision == 0 {
		s.engine.endAll(f, cancellation(h, r.CancelReason))
		return
	}
	// etcd keeps a compacted watch, and answers no progress request, until it is cancelled.
	s.queue.Cancel(f.id)
	for sub := range f.subscribers.All() {
		// A twin that is further on than the feed's start may have lost nothing.
		if at := sub.position(); at <= f.from || at+1 < r.CompactRevision {
			s.engine.end(sub, Ending{Header: h.At(0), CompactRevision: r.CompactRevision, Reason: r.CancelReason})
		}
	}
	s.engine.requeue(f)
}

func (s *Stream) events(f *feed, r *pb.WatchResponse, h wire.Header) {
	held := s.conn.fragments[f.id]
	if !wellFormed(held, r.Events) {
		s.engine.endAll(f, Ending{Header: h.At(0), Err: errMalformed})
		return
	}
	events := r.Events
	if held != nil || r.Fragment {
		events = s.reassemble(f, append(held, r.Events...), r.Fragment)
	}
	if len(events) == 0 {
		return
	}
	s.deliver(f, events, h)
	if s.proxyMaySkip(events, h) {
		s.engine.requeue(f)
	}
}

// proxyMaySkip reports whether events may be only the first batch of a catch-up through
// grpc-proxy. The proxy takes that batch's header for its position, and if another client
// watches the same range, it silently skips the rest. A new watch from the cursor does not.
func (s *Stream) proxyMaySkip(events []*mvccpb.Event, h wire.Header) bool {
	viaProxy := s.conn.dialect == wire.Foreign && h.MemberID != 0
	return viaProxy && h.Revision > events[len(events)-1].Kv.ModRevision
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
		whole = firstAfter(events, events[len(events)-1].Kv.ModRevision-1)
	}
	if whole == 0 {
		s.conn.fragments[f.id] = events
		return nil
	}
	s.conn.fragments[f.id] = slices.Clone(events[whole:])
	return events[:whole]
}

// firstAfter returns the index of the first event above revision.
func firstAfter(events []*mvccpb.Event, revision int64) int {
	if events[0].Kv.ModRevision > revision {
		return 0
	}
	return sort.Search(len(events), func(i int) bool { return events[i].Kv.ModRevision > revision })
}

func (s *Stream) deliver(f *feed, events []*mvccpb.Event, h wire.Header) {
	// The header of a catch-up batch has the store's revision, which may be far ahead.
	last := events[len(events)-1].Kv.ModRevision
	s.engine.config.batches++
	s.batch = Batch{Header: h.At(last), Events: events, Serial: s.engine.config.batches}
	for sub := range f.subscribers.All() {
		if !sub.offer(&s.batch) {
			s.engine.pause(sub)
		}
	}
	s.batch = Batch{}
	f.cursor = max(f.cursor, last)
	s.engine.freeSlot(f)
	s.settle(f)
}

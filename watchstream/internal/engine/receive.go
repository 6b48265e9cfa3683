package engine

import (
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Receive takes the next response of the gRPC stream, which must not be [Stream.Busy]. It keeps the
// events but never edits them, and ignores a response that is for no known watcher.
func (s *Stream) Receive(r *pb.WatchResponse) {
	if s.role == closed || r == nil {
		return
	}
	if len(r.Events) > 0 {
		s.events++
	}
	h := wire.HeaderOf(r)
	if sameCluster := s.observe(h); sameCluster {
		s.dispatch(r, h)
		s.checkpointIfDue(h)
	}
	s.engine.finishCall()
}

func (s *Stream) dispatch(r *pb.WatchResponse, h wire.Header) {
	ends := r.Canceled || r.CompactRevision != 0
	switch src := s.byID.Get(r.WatchId); {
	case r.Created:
		s.answered(r, h)
	case r.WatchId == wire.NoID && !ends && len(r.Events) == 0:
		s.streamProgress(h)
	case src == nil:
	case ends:
		s.ended(src, r, h)
	case src.state == sweeping:
		src.needsSweep = true
	case src.state != watching:
	case len(r.Events) > 0 || r.Fragment || s.fragments[src.id] != nil:
		s.receiveEvents(src, r, h)
	default:
		s.sourceProgress(src, h)
	}
}

// ended takes the response with which the server ends a watcher, or answers its cancel.
func (s *Stream) ended(src *source, r *pb.WatchResponse, h wire.Header) {
	s.byID.Delete(src.id)
	if src.state != watching {
		s.sweep(src)
		return
	}
	if err := wire.LostHistory(r.CancelReason); err != nil { // as our proxy says
		s.engine.loseHistory(err)
		return
	}
	f := src.feed
	src.detach()
	if r.CompactRevision == 0 {
		s.engine.sourceFailed(f, cancellation(h, r.CancelReason), everyone)
		return
	}
	// etcd keeps a compacted watcher, and answers no progress request, until it is cancelled.
	s.queue.Cancel(control.Cancel{ID: src.id})
	// Only subscribers that needed a compacted revision end. A twin that is further on has lost nothing.
	// etcd still has CompactRevision itself, so a subscriber at the revision before it can go on.
	lost := r.CompactRevision - 2
	if !src.fromPresent { // the server will not start where it was asked to, whatever revision it names
		lost = max(lost, src.cursor)
	}
	s.engine.sourceFailed(f, Ending{Header: h.At(0), CompactRevision: r.CompactRevision, Reason: r.CancelReason}, lost)
}

func (s *Stream) receiveEvents(src *source, r *pb.WatchResponse, h wire.Header) {
	e, held := s.engine, s.fragments[src.id]
	if !wellFormed(held, r.Events) {
		e.fail(src, Ending{Header: h.At(0), Err: errMalformed}, everyone)
		return
	}
	events := r.Events
	if held != nil || r.Fragment {
		events = s.reassemble(src, append(held, r.Events...), r.Fragment)
	}
	if len(events) == 0 {
		return
	}
	src.needsSweep = true
	startedAt := src.cursor
	good, why := s.vet(src, events, h)
	if len(good) > 0 {
		s.deliver(src, good, h)
	}
	switch {
	case len(good) < len(events):
		e.fail(src, why, events[len(good)].Kv.ModRevision-1)
	case s.maySkip(src, startedAt, h):
		e.replace(src)
	case !src.feed.unused(): // a new shared prefix is kept until progress comes, for feeds to join
		s.settle(src)
	}
}

// deliver takes whole revisions that follow the cursor of src, and posts those that are new to its feed.
func (s *Stream) deliver(src *source, all []*mvccpb.Event, h wire.Header) {
	e, f, last := s.engine, src.feed, all[len(all)-1]
	revision := last.Kv.ModRevision
	src.advance(revision)
	if revision <= f.cursor || f.unused() { // the other source was first, or there is nobody to tell
		f.cursor = max(f.cursor, revision)
		return
	}
	// The header of a catch-up has the store's revision, which may be far ahead of the events.
	n := news{kind: events, batch: &batch.Batch{Header: h.At(revision), Events: all[batch.FirstAfter(all, f.cursor):]}}
	if f.outbox != nil && f.outbox.queue.Len() >= maxQueuedNews {
		n.delays = s
	}
	e.post(f, n)
	e.freeSlot(f)
	// A filter can hide a later event of the same key and revision, with which the store would agree instead.
	if revision > e.timeline.LastEvent.Revision && !f.spec.FilterPut && !f.spec.FilterDelete {
		e.timeline.LastEvent = wire.FingerprintOf(last)
	}
}

// reassemble returns the events of a fragmented response that can be delivered, and holds the rest.
// Callers who asked for fragments get the response whole, as from the stock client. A refill is
// delivered revision by revision, so that it can pause again.
func (s *Stream) reassemble(src *source, events []*mvccpb.Event, more bool) []*mvccpb.Event {
	if !more || len(events) == 0 {
		delete(s.fragments, src.id)
		return events
	}
	if s.fragments == nil {
		s.fragments = make(map[int64][]*mvccpb.Event)
	}
	whole := 0
	if f := src.feed; !f.spec.Fragment || f.placement == refill {
		whole = batch.FirstAfter(events, events[len(events)-1].Kv.ModRevision-1)
	}
	if whole == 0 {
		s.fragments[src.id] = events
		return nil
	}
	s.fragments[src.id] = slices.Clone(events[whole:])
	return events[:whole]
}

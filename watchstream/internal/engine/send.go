package engine

import (
	"math"

	"github.com/watchstream/etcdwatch/watchstream/internal/control"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// maxTake is the most sources, and the most cancels, that one Take deals with. Creates go first, so
// without a bound they could hold back cancels for ever.
const maxTake = control.Window / 2

// firstID is not 1, so that a server that counts for itself cannot pass for one that echoes.
const firstID = 100

// purpose is what a create request is sent for.
type purpose uint8

const (
	probe       purpose = iota // to be refused, which shows the store's revision
	barrier                    // to be refused, which also checks the permission: see share.go
	sweep                      // to free what etcd holds for a cancelled id: see [Stream.sweep]
	fromCursor                 // to make a watcher with a start revision
	fromPresent                // to make one without
)

// create is a create request that awaits its answer.
type create struct {
	purpose purpose
	id      int64 // 0 where the server chooses
	// source is the one that it makes, or nil. waiting are those that only need its answer.
	source  *source
	waiting []*source
	mark    control.Mark
	// keyBytes is the length of its key and range end.
	keyBytes int
	// head and round are Stream.head and progress.round when it was sent.
	head  int64
	round uint64
}

// requests is what one call of Take returns.
type requests struct {
	stream *Stream
	list   []wire.Request
	// last is the create at the end of list, or nil. It is valid until the next is added.
	last *create
}

// Take appends the next requests to buf. The driver must send them in order. It is woken for more.
func (s *Stream) Take(buf []wire.Request) []wire.Request {
	r := requests{stream: s, list: buf}
	switch {
	case s.role == closed:
		return buf
	case !s.connected && s.inflight.Len() == 0:
		r.addProbe()
		return r.list
	case !s.connected:
		return buf
	}
	for n := 0; n < maxTake && s.hasCreate(); n++ {
		r.addSource(s.queue.NextCreate())
	}
	for n := 0; n < maxTake && s.queue.CancelReady(); n++ {
		r.addCancel(s.queue.TakeCancel())
	}
	if s.wantsProbe() {
		r.addProbe()
	}
	if s.progress.wanted {
		s.progress.wanted, s.progress.askedEarly = false, s.catchingUp()
		s.progress.asked++
		r.list = append(r.list, wire.Request{Kind: wire.Progress})
		if s.role == catchUp {
			s.engine.startRefills() // which cannot get ahead of the request now
		}
	}
	s.engine.finishCall()
	return r.list
}

// sendable reports whether Take has a request to return. The first probe does not count, as the driver
// takes that without being woken.
func (s *Stream) sendable() bool {
	return s.connected && (s.hasCreate() || s.queue.CancelReady() || s.wantsProbe() || s.progress.wanted)
}

func (s *Stream) mayCreate() bool { return s.server.OrderedCreates || s.inflight.Len() == 0 }

func (s *Stream) hasCreate() bool {
	return s.takesSources() && s.queue.NextCreate() != nil && s.mayCreate()
}

func (s *Stream) wantsProbe() bool { return (s.wantsAnswer || s.queue.NeedsMark()) && s.mayCreate() }

// newID returns an id that the stream has not used, or 0 to let the server choose.
func (s *Stream) newID() int64 {
	if !s.server.OrderedCreates {
		return 0
	}
	s.usedIDs++
	return firstID + s.usedIDs
}

func (r *requests) add(c create, request wire.Request) {
	s := r.stream
	c.id, c.mark, c.head, c.round = request.ID, s.queue.Mark(), s.head, s.progress.round
	c.keyBytes = len(request.Spec.Key) + len(request.Spec.End)
	s.inflight.Push(c)
	s.wantsAnswer = false
	r.list, r.last = append(r.list, request), s.inflight.Back()
}

func (r *requests) addProbe() { r.add(create{purpose: probe}, wire.Probe(r.stream.newID())) }

func (r *requests) addCancel(c control.Cancel) {
	if c.Sweep {
		spec := wire.Spec{Key: r.stream.engine.readableKey}
		r.add(create{purpose: sweep}, wire.Request{Kind: wire.Create, ID: c.ID, Spec: spec, Start: math.MaxInt64})
	}
	r.list = append(r.list, wire.Request{Kind: wire.Cancel, ID: c.ID})
}

// addSource takes src off the control queue. It is created, waits for the answer to another create, or
// goes to another stream.
func (r *requests) addSource(src *source) {
	s, f := r.stream, src.feed
	if s.role != standby && s.engine.obtainHome(f) != s { // what has been learnt of the store since has changed that
		s.engine.replace(src)
		return
	}
	purpose := s.purposeFor(f)
	if purpose == probe {
		if r.last == nil || r.last.purpose != probe {
			r.addProbe()
		}
		r.wait(src)
		return
	}
	if purpose == fromPresent && f.placement == fresh && !f.opened && s.takesBarriers() {
		if target := s.joinTarget(f); target != nil {
			r.addBarrier(target)
			r.wait(src)
			return
		}
	}
	r.addCreate(src, purpose)
}

// wait has src wait for the answer to the last create. Only one of the same Take will do, because an
// earlier one may be answered with a revision from before the Watch call.
func (r *requests) wait(src *source) {
	r.stream.markSent(src, waiting)
	r.last.waiting = append(r.last.waiting, src)
}

// joinTarget returns the source that f can join by a barrier, or nil.
func (s *Stream) joinTarget(f *feed) *source {
	if target := s.prefixSourceFor(f); target != nil {
		return target
	}
	return s.sharedSource(f.spec, false)
}

// addBarrier makes sure that the last create names the id and the range of target.
func (r *requests) addBarrier(target *source) {
	switch {
	case target.state == unsent: // its own create will do
		r.addCreate(target, fromPresent)
	case r.last == nil || r.last.id != target.id:
		r.add(create{purpose: barrier}, wire.Request{Kind: wire.Create, ID: target.id, Spec: target.feed.spec})
	}
}

func (r *requests) addCreate(src *source, p purpose) {
	s, f := r.stream, src.feed
	s.markSent(src, creating)
	src.id, src.askedBefore = s.newID(), s.progress.asked
	request := wire.Request{Kind: wire.Create, ID: src.id, Spec: f.spec}
	request.Spec.Fragment = f.spec.Fragment || (f.placement == refill && f.largeEvents)
	if p == fromCursor {
		src.cursor = f.cursor
		request.Start = s.startRevision(f)
	} else {
		src.fromPresent = true
		s.makeShared(src)
	}
	r.add(create{purpose: p, source: src}, request)
}

func (s *Stream) purposeFor(f *feed) purpose {
	switch {
	// A watcher that starts above the store's revision silences progress for the whole stream. So a
	// feed that may be up to date asks for the present. If the answer shows that the store has moved
	// on, it asks again from its cursor.
	case f.cursor == now || (s.server.TrustedProgress && f.cursor >= s.head):
		return fromPresent
	// On a quiet stream, head may be long out of date and hide how much history there is to fetch.
	case f.placement == fresh && f.cursor >= 0 && s.role == live && s.watchers > 0 && s.server.TrueRevisions && s.server.QuietProbes:
		return probe
	default:
		return fromCursor
	}
}

// startRevision returns the revision to ask for. At the very revision that etcd has compacted, two
// losses cannot be told from the events. A feed that is open to either starts a revision earlier, and so
// gets a compaction error instead.
func (s *Stream) startRevision(f *feed) int64 {
	maySkipDelete := f.opened && !s.server.KeepsCompactedDelete
	// Without the puts, a delete that has lost its previous value looks like one that never had any.
	mayLosePrevKV := f.needsPrevKV() && f.spec.FilterPut
	if (maySkipDelete || mayLosePrevKV) && f.cursor > 0 {
		return f.cursor
	}
	return f.cursor + 1
}

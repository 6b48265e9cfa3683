package engine_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	rigSlice = 8
	// rigStart is the store's revision when a test begins.
	rigStart = 100
)

// rig is an engine whose server is played by the test, one response at a time. It reaches
// orders of responses, and sizes, that the simulator does not.
type rig struct {
	*engine.Engine
	t        *testing.T
	config   engine.Config
	revision int64
	streams  []*rigStream // in the order of their start
	// sinkCalls counts all that the engine has told its subscribers.
	sinkCalls int
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, revision: rigStart, config: engine.Config{Share: true}}
	r.config.Jobs = engine.Jobs{Slice: rigSlice, Wake: func() {}}
	r.Engine = engine.New(&r.config, r)
	return r
}

func (r *rig) Start(s *engine.Stream, _ engine.Driver) engine.Driver {
	r.streams = append(r.streams, &rigStream{Stream: s, rig: r, ids: make(map[string]int64), taken: make(map[int64]bool)})
	return r.streams[len(r.streams)-1]
}

func (r *rig) Idle() {}

// subscribe starts a watch that the server has yet to hear of.
func (r *rig) subscribe(spec wire.Spec, revision int64) *rigSink {
	s := &rigSink{rig: r}
	r.Subscribe(&s.sub, s, spec, revision)
	return s
}

// watch opens a watch of key from the present.
func (r *rig) watch(key string) *rigSink {
	s := r.subscribe(wire.Spec{Key: key}, 0)
	r.serve()
	return s
}

// serve answers all creates and cancels. Progress requests are for the test to answer.
func (r *rig) serve() {
	for again := true; again; {
		again = false
		for i := 0; i < len(r.streams); i++ { // a Take may start another
			s := r.streams[i]
			r.work()
			for _, req := range s.Take(nil) {
				s.answer(req)
				again = true
			}
		}
	}
}

// work finishes the engine's jobs.
func (r *rig) work() {
	for r.config.Jobs.Work() { // working is all there is to do
	}
}

// write returns the event of a new revision.
func (r *rig) write(key string) *mvccpb.Event {
	r.revision++
	return putAt(key, r.revision)
}

func putAt(key string, revision int64) *mvccpb.Event {
	return &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: []byte(key), CreateRevision: 1, ModRevision: revision}}
}

type rigStream struct {
	*engine.Stream
	rig *rig
	// ids has the latest watch that was made for each key, and taken all ids in use.
	ids     map[string]int64
	taken   map[int64]bool
	stopped bool
}

func (s *rigStream) Wake()                            {}
func (s *rigStream) TickIn(time.Duration)             {}
func (s *rigStream) Turn(time.Duration) time.Duration { return 0 }
func (s *rigStream) Connected() string                { return "" }
func (s *rigStream) Stop(error)                       { s.stopped = true }

func (s *rigStream) stamp(r *pb.WatchResponse) *pb.WatchResponse {
	r.Header = &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: s.rig.revision}
	return r
}

func (s *rigStream) send(r *pb.WatchResponse) {
	for s.Busy() {
		s.rig.config.Jobs.Work()
	}
	s.Receive(s.stamp(r))
}

func (s *rigStream) answer(req wire.Request) {
	switch {
	case req.Kind == wire.Progress:
	case req.Kind == wire.Cancel:
		delete(s.taken, req.ID)
		s.send(&pb.WatchResponse{WatchId: req.ID, Canceled: true})
	case req.Start < 0:
		s.refuse(rpctypes.ErrCompacted.Error())
	case s.taken[req.ID]:
		s.refuse(wire.DuplicateIDReason)
	default:
		s.ids[req.Spec.Key], s.taken[req.ID] = req.ID, true
		s.send(&pb.WatchResponse{WatchId: req.ID, Created: true})
	}
}

// serve answers the creates and cancels of this stream alone, and returns all its requests.
func (s *rigStream) serve() (seen []wire.Request) {
	for {
		s.rig.work()
		requests := s.Take(nil)
		if len(requests) == 0 {
			return seen
		}
		for _, req := range requests {
			s.answer(req)
		}
		seen = append(seen, requests...)
	}
}

// connectOld answers the first probe as an etcd does whose progress cannot be trusted.
func (s *rigStream) connectOld() {
	s.Take(nil)
	s.refuse("mvcc: watcher range is empty")
}

func (s *rigStream) refuse(reason string) {
	s.send(&pb.WatchResponse{WatchId: wire.NoID, Created: true, Canceled: true, CancelReason: reason})
}

// response is one with events, for the watch of their key.
func (s *rigStream) response(events ...*mvccpb.Event) *pb.WatchResponse {
	id, ok := s.ids[string(events[0].Kv.Key)]
	require.True(s.rig.t, ok, "the stream does not watch %s", events[0].Kv.Key)
	return s.stamp(&pb.WatchResponse{WatchId: id, Events: events})
}

func (s *rigStream) deliver(events ...*mvccpb.Event) { s.send(s.response(events...)) }

// progress answers a progress request.
func (s *rigStream) progress() { s.send(&pb.WatchResponse{WatchId: wire.NoID}) }

type rigSink struct {
	rig  *rig
	sub  engine.Subscriber
	full bool
	// got has the revision of each event.
	got []int64
	// batches counts the calls of Deliver that it took.
	batches     int
	checkpoints []int64
	ending      *engine.Ending
}

func (s *rigSink) Audience() *engine.Audience { return nil }

func (s *rigSink) Checkpoint(h wire.Header) { s.checkpoints = append(s.checkpoints, h.Revision) }

func (s *rigSink) Open(wire.Header) { s.rig.sinkCalls++ }

func (s *rigSink) Deliver(b *batch.Batch, from int) int {
	s.rig.sinkCalls++
	if s.full {
		return 0
	}
	s.batches++
	for _, ev := range b.Events[from:] {
		s.got = append(s.got, ev.Kv.ModRevision)
	}
	return len(b.Events) - from
}

func (s *rigSink) Full() bool { return s.full }

func (s *rigSink) Progress(wire.Header, uint64) bool {
	s.rig.sinkCalls++
	return !s.full
}

func (s *rigSink) End(e engine.Ending) {
	s.rig.sinkCalls++
	s.ending = &e
}

// revisions returns those from first to last.
func revisions(first, last int64) (all []int64) {
	for ; first <= last; first++ {
		all = append(all, first)
	}
	return all
}

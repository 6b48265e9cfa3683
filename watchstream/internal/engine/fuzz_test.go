package engine_test

import (
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// FuzzResponses feeds an engine responses that follow no protocol. It must not panic,
// give a sink anything out of turn or out of order, or keep anything afterwards.
func FuzzResponses(f *testing.F) {
	const handshake = "\x00\x00\x00\x01\x07\x03\x00\x05\x01\x01"
	f.Add([]byte(handshake + "\x07\x01\x02\x05\x00\x07\x08\x02\x07\x00\x06\x00\x01"))
	f.Add([]byte(handshake + "\x07\x01\x02\x05\x00\x00\x00\x00\x01\x07\x03\x00\x06\x02\x04\x01\x07\x00\x00\x09\x00\x03"))
	f.Add([]byte(handshake + "\x07\x01\x02\x05\x00\x07\x0c\x02\x07\x00\x06\x00\x07\x22\x02\x00\x00\x09\x02\x00"))
	f.Fuzz(func(t *testing.T, data []byte) {
		z := &fuzzer{t: t, data: data, config: engine.Config{Share: true, RefreshPeriod: time.Second}}
		z.config.Jobs = engine.Jobs{Slice: 2, Wake: func() {}}
		z.engine = engine.New(&z.config, z)
		for len(z.data) > 0 {
			z.step()
		}
		for _, s := range z.sinks {
			s.over = true
			z.engine.Cancel(&s.sub)
		}
		for z.config.Jobs.Work() { // working is all there is to do
		}
		if c := z.config.Counters; c.Watches != 0 || c.Paused != 0 || c.Watchers != 0 || c.Streams != 0 || c.Depth != 0 {
			t.Fatalf("left over with no watch: %+v", c)
		}
	})
}

type fuzzer struct {
	t      *testing.T
	data   []byte
	config engine.Config
	engine *engine.Engine
	stream *engine.Stream // the newest
	sinks  []*orderSink
}

func (z *fuzzer) Start(s *engine.Stream, _ engine.Driver) engine.Driver { z.stream = s; return z }
func (z *fuzzer) Idle()                                                 {}
func (z *fuzzer) Wake()                                                 {}
func (z *fuzzer) Connected() string                                     { return "" }
func (z *fuzzer) TickIn(time.Duration)                                  {}
func (z *fuzzer) Turn(time.Duration) time.Duration                      { return 0 }
func (z *fuzzer) Stop(error)                                            {}

// next returns a number below n from the input.
func (z *fuzzer) next(n int) int64 {
	if len(z.data) == 0 {
		return 0
	}
	b := z.data[0]
	z.data = z.data[1:]
	return int64(int(b) % n)
}

func (z *fuzzer) step() {
	switch op := z.next(10); {
	case op == 0 || z.stream == nil:
		s := &orderSink{t: z.t}
		z.sinks = append(z.sinks, s)
		kind := z.next(8)
		s.refuses = kind&4 != 0
		z.engine.Subscribe(&s.sub, s, wire.Spec{Key: "k", Fragment: kind&1 != 0, ProgressNotify: kind&2 != 0}, (z.next(8)+1)%8-1)
	case op == 1:
		z.stream.Take(nil)
	case op == 2:
		s := z.sinks[z.next(len(z.sinks))]
		s.over = true
		z.engine.Cancel(&s.sub)
	case op == 3:
		z.stream.Disconnect()
	case op == 4:
		z.engine.RequestProgress(nil)
	case op == 5:
		z.stream.Tick(time.Second)
		z.config.Jobs.Work()
	case op == 6:
		s := z.sinks[z.next(len(z.sinks))]
		s.refuses = false
		z.engine.Resume(&s.sub)
	default:
		for z.stream.Busy() {
			z.config.Jobs.Work()
		}
		z.stream.Receive(z.response())
	}
}

func (z *fuzzer) response() *pb.WatchResponse {
	flags := z.next(256)
	r := &pb.WatchResponse{Created: flags&1 != 0, Canceled: flags&2 != 0, Fragment: flags&4 != 0, WatchId: []int64{-1, 0, 101, 102, 103, 104}[z.next(6)]}
	if rev := z.next(16); flags&16 == 0 {
		r.Header = &pb.ResponseHeader{ClusterId: uint64(1 + flags>>7), MemberId: uint64(1 - flags>>6&1), Revision: rev - 1}
	}
	r.CancelReason = []string{
		"", rpctypes.ErrCompacted.Error(), "mvcc: duplicate watch ID provided on the WatchStream",
		rpctypes.ErrGRPCInvalidAuthToken.Error(),
	}[z.next(4)]
	if flags&32 != 0 {
		r.CompactRevision = z.next(16) - 1
	}
	for more := flags&8 != 0; more; more = z.next(2) != 0 {
		ev := &mvccpb.Event{}
		if rev := z.next(16); rev != 15 {
			ev.Kv = &mvccpb.KeyValue{ModRevision: rev}
		}
		r.Events = append(r.Events, ev)
	}
	return r
}

// orderSink checks what holds whatever the server says.
type orderSink struct {
	t                     *testing.T
	sub                   engine.Subscriber
	opened, over, refuses bool
	lastEvent, told       int64
}

func (s *orderSink) require(ok bool, what string) {
	if !ok || s.over {
		s.t.Fatalf("%s, with over=%v", what, s.over)
	}
}

func (s *orderSink) Audience() *engine.Audience { return nil }
func (s *orderSink) Checkpoint(wire.Header)     {}

func (s *orderSink) Open(wire.Header) {
	s.require(!s.opened, "opened again")
	s.opened = true
}

func (s *orderSink) Deliver(b *batch.Batch, from int) int {
	s.require(s.opened && b.Events[from].Kv.ModRevision > s.lastEvent, "an event came early or again")
	if s.refuses {
		return 0
	}
	for _, ev := range b.Events[from:] {
		s.require(ev.Kv.ModRevision >= s.lastEvent, "events came out of order")
		s.lastEvent = ev.Kv.ModRevision
	}
	return len(b.Events) - from
}

func (s *orderSink) Full() bool { return s.refuses }

func (s *orderSink) Progress(h wire.Header, _ uint64) bool {
	s.require(s.opened && h.Revision >= max(s.lastEvent, s.told, 1), "progress came early or went back")
	s.told = h.Revision
	return true
}

func (s *orderSink) End(e engine.Ending) {
	s.require(e.Err != nil || e.CompactRevision != 0, "ended without a cause")
	s.over = true
}

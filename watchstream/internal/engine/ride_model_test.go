package engine_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const ferrySeeds = 300

var ferrySpecs = []wire.Spec{
	{Key: "a", End: "z"}, {Key: "a", End: "z", PrevKV: true}, {Key: "a", End: "d"}, {Key: "a", End: "d", Fragment: true},
	{Key: "b", End: "d"}, {Key: "a"}, {Key: "b"}, {Key: "b", PrevKV: true}, {Key: "c"}, {Key: "e"},
}

// ferry is an engine with nested watches, which rests after nearly every step of a pass. Anything
// that may happen during a rest does.
type ferry struct {
	*engine.Engine
	*rand.Rand
	t       *testing.T
	config  engine.Config
	log     []*mvccpb.Event // one for each revision above rigStart
	streams []*ferryStream
	sinks   []*ferrySink
	depth   int
	// calm stops all faults, and denyWide has the server refuse the widest range.
	calm, denyWide bool
	requests       int
}

func (f *ferry) head() int64 { return rigStart + int64(len(f.log)) }
func (f *ferry) Idle()       {}

func (f *ferry) Start(s *engine.Stream) engine.Driver {
	f.streams = append(f.streams, &ferryStream{Stream: s, ferry: f, watchers: map[int64]*ferryWatcher{}})
	return f.streams[len(f.streams)-1]
}

type ferryWatcher struct {
	spec wire.Spec
	at   int64
}

type ferryStream struct {
	*engine.Stream
	ferry    *ferry
	watchers map[int64]*ferryWatcher
	in       []wire.Request
	out      []*pb.WatchResponse
	// busy is set during Receive, and breaking during Disconnect.
	busy, breaking, stopped, lapsed bool
}

func (s *ferryStream) Wake()        {}
func (s *ferryStream) Established() {}
func (s *ferryStream) Stop(error)   { s.stopped = true }

func (s *ferryStream) say(r *pb.WatchResponse) {
	r.Header = &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: s.ferry.head()}
	s.out = append(s.out, r)
}

func (f *ferry) between(spec wire.Spec, after, upTo int64) (events []*mvccpb.Event) {
	for _, ev := range f.log {
		key := string(ev.Kv.Key)
		if ev.Kv.ModRevision > after && ev.Kv.ModRevision <= upTo && key >= spec.Key && spec.Reaches(key) {
			events = append(events, ev)
		}
	}
	return events
}

func (s *ferryStream) sync() {
	for _, id := range slices.Sorted(maps.Keys(s.watchers)) {
		w := s.watchers[id]
		if events := s.ferry.between(w.spec, w.at, s.ferry.head()); events != nil {
			s.say(&pb.WatchResponse{WatchId: id, Events: events})
		}
		w.at = max(w.at, s.ferry.head())
	}
}

// serve has the server read all requests.
func (s *ferryStream) serve() {
	refuse := func(reason string) {
		s.say(&pb.WatchResponse{WatchId: wire.NoID, Created: true, Canceled: true, CancelReason: reason})
	}
	for _, r := range s.in {
		s.ferry.requests++
		switch {
		case r.Kind == wire.Progress:
			if s.sync(); len(s.watchers) > 0 {
				s.say(&pb.WatchResponse{WatchId: wire.NoID})
			}
		case r.Kind == wire.Cancel:
			if s.watchers[r.ID] != nil {
				delete(s.watchers, r.ID)
				s.say(&pb.WatchResponse{WatchId: r.ID, Canceled: true})
			}
		case r.Start < 0:
			refuse(rpctypes.ErrCompacted.Error())
		case s.lapsed:
			refuse(rpctypes.ErrGRPCInvalidAuthToken.Error())
		case s.ferry.denyWide && r.Spec.End == "z":
			refuse(rpctypes.ErrGRPCPermissionDenied.Error())
		case s.watchers[r.ID] != nil:
			refuse(wire.DuplicateIDReason)
		default:
			s.watchers[r.ID] = &ferryWatcher{r.Spec, s.ferry.head()}
			if r.Start > 0 {
				s.watchers[r.ID].at = r.Start - 1
			}
			s.say(&pb.WatchResponse{WatchId: r.ID, Created: true})
		}
	}
	s.in = nil
}

func (s *ferryStream) receive() {
	if !s.busy && len(s.out) > 0 {
		r := s.out[0]
		s.out, s.busy = s.out[1:], true
		s.Receive(r)
		s.busy = false
	}
}

type ferrySink struct {
	ferry *ferry
	sub   engine.Subscriber
	spec  wire.Spec
	// at is the revision up to which it has had everything.
	at                         int64
	fromNow, open, full, ended bool
}

func (s *ferrySink) Open(h wire.Header) {
	require.False(s.ferry.t, s.open)
	if s.open = true; s.fromNow {
		require.GreaterOrEqual(s.ferry.t, h.Revision, s.at)
		s.at = h.Revision
	}
}

func (s *ferrySink) Deliver(b *batch.Batch, from int) bool {
	if !s.full {
		if want := s.ferry.between(s.spec, s.at, b.Header.Revision); !s.open || s.ended || !slices.Equal(want, b.Events[from:]) {
			s.ferry.t.Fatalf("%+v at %d got %v, want %v", s.spec, s.at, b.Events[from:], want)
		}
		s.at = b.Header.Revision
	}
	return !s.full
}

func (s *ferrySink) Full() bool { return s.full }

func (s *ferrySink) Progress(h wire.Header, _ uint64) bool {
	require.Empty(s.ferry.t, s.ferry.between(s.spec, s.at, h.Revision), "progress overtook events")
	return !s.full
}

func (s *ferrySink) End(e engine.Ending) {
	require.Equal(s.ferry.t, "z", s.spec.End, "ended with %+v", e)
	s.ended = true
}

func (f *ferry) step() {
	if f.calm || f.depth > 3 {
		return
	}
	f.depth++
	defer func() { f.depth-- }()
	f.streams = slices.DeleteFunc(f.streams, func(s *ferryStream) bool { return s.stopped })
	f.sinks = slices.DeleteFunc(f.sinks, func(s *ferrySink) bool { return s.ended })
	switch n := f.IntN(200); {
	case n < 14 || len(f.sinks) == 0:
		s := &ferrySink{ferry: f, spec: ferrySpecs[f.IntN(len(ferrySpecs))], at: f.head(), fromNow: f.IntN(3) > 0}
		revision := int64(0)
		if !s.fromNow {
			revision = f.head() + 3 - f.Int64N([]int64{5, 60}[f.IntN(2)])
			s.at = revision - 1
		}
		f.sinks = append(f.sinks, s)
		f.Subscribe(&s.sub, s, s.spec, revision)
	case n < 24:
		s := f.sinks[f.IntN(len(f.sinks))]
		s.ended = true
		f.Cancel(&s.sub)
	case n < 32:
		s := f.sinks[f.IntN(len(f.sinks))]
		if s.full = !s.full && f.IntN(2) == 0; !s.full {
			f.Resume(&s.sub)
		}
	case n < 44:
		ev := putAt(string(rune('a'+f.IntN(5))), f.head()+1)
		ev.Kv.CreateRevision = ev.Kv.ModRevision // so that it needs no previous value
		f.log = append(f.log, ev)
	case n < 45:
		f.RequestProgress()
	case n < 46:
		f.denyWide = f.IntN(4) == 0
	case len(f.streams) > 0:
		if s := f.streams[f.IntN(len(f.streams))]; !s.breaking {
			s.step(n)
		}
	}
}

func (s *ferryStream) step(n int) {
	switch {
	case n < 47 && !s.busy:
		s.breaking, s.in, s.out, s.watchers, s.lapsed = true, nil, nil, map[int64]*ferryWatcher{}, false
		s.Disconnect()
		s.breaking = false
	case n < 48:
		s.HandOver()
	case n < 49:
		s.lapsed = s.lapsed || s.ferry.IntN(3) == 0
	case n < 53:
		s.Refresh()
	case n < 65:
		s.Tick()
	case n < 95:
		s.in = s.Take(s.in)
	case n < 120:
		s.serve()
	case n < 135:
		s.sync()
	default:
		s.receive()
	}
}

// settle lets every stream say all that it has to, for a few seconds' worth of ticks.
func (f *ferry) settle() {
	for range 40 {
		for i := 0; i < len(f.streams); i++ {
			if s := f.streams[i]; !s.stopped {
				s.Tick()
				s.in = s.Take(s.in)
				s.serve()
				for s.sync(); len(s.out) > 0; {
					s.receive()
				}
			}
		}
	}
}

func TestNestedWatchesGetEveryEventOnceWhateverHappensDuringRests(t *testing.T) {
	for seed := range uint64(ferrySeeds) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			f := &ferry{t: t, Rand: rand.New(rand.NewPCG(seed, 0))}
			f.config = engine.Config{Share: true, HasPassword: true, Slice: 1 + f.IntN(3), PrefixDenied: func(string) {}}
			f.config.Rest = func() {
				for range f.IntN(4) {
					f.step()
				}
			}
			f.config.SharedPrefixes = [][]wire.Spec{nil, {ferrySpecs[2]}, {ferrySpecs[0], ferrySpecs[2]}}[seed%3]
			f.Engine = engine.New(&f.config, f)
			defer func() {
				if p := recover(); p != nil {
					t.Fatalf("panic: %v\n%s", p, debug.Stack())
				}
			}()
			for range 200 + f.IntN(1200) {
				f.step()
			}

			f.calm = true
			for _, s := range f.sinks {
				s.full = false
				f.Resume(&s.sub)
			}
			f.settle()
			for _, s := range f.sinks {
				require.True(t, s.ended || s.open, "a Watch call never returns")
				require.True(t, s.ended || f.between(s.spec, s.at, f.head()) == nil, "events never come")
			}
			before := f.requests
			f.settle()
			require.Equal(t, before, f.requests, "the engine never falls quiet")
			for _, s := range f.sinks {
				f.Cancel(&s.sub)
			}
			c := f.config.Counters
			require.Zero(t, [...]int{c.Watches, c.Paused, c.Feeds, c.Streams}, "left over with no watch")
		})
	}
}

package engine_test

import (
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// stage is an engine whose streams answer only when a test tells them to.
type stage struct {
	t        *testing.T
	config   engine.Config
	engine   *engine.Engine
	revision int64
	ends     []*farEnd // in the order in which they were started
}

func newStage(t *testing.T) *stage {
	st := &stage{t: t, revision: 100, config: engine.Config{Share: true, HasPassword: true, Slice: 256, Rest: func() {}}}
	st.engine = engine.New(&st.config, st)
	return st
}

func (st *stage) Idle() {}

func (st *stage) Start(s *engine.Stream) engine.Driver {
	st.ends = append(st.ends, &farEnd{stage: st, stream: s, watches: map[int64]string{}})
	return st.ends[len(st.ends)-1]
}

func (st *stage) watch(key string, revision int64) *orderSink {
	s := &orderSink{t: st.t}
	st.engine.Subscribe(&s.sub, s, wire.Spec{Key: key}, revision)
	return s
}

// settle lets every stream say all that it has to.
func (st *stage) settle() {
	for range 5 {
		for i := 0; i < len(st.ends); i++ {
			st.ends[i].serve()
			st.ends[i].progress()
		}
	}
}

// serverWatches counts the watches of key on all streams that are open.
func (st *stage) serverWatches(key string) (n int) {
	for _, end := range st.ends {
		for _, watched := range end.watches {
			if watched == key && !end.stopped {
				n++
			}
		}
	}
	return n
}

// farEnd is the server's end of one stream.
type farEnd struct {
	*stage
	stream  *engine.Stream
	watches map[int64]string
	unread  []wire.Request
	asked   int   // progress requests that it has yet to answer
	refusal error // for every create, if set
	stopped bool
}

func (end *farEnd) Wake()        {}
func (end *farEnd) Established() {}
func (end *farEnd) Stop(error)   { end.stopped = true }

func (end *farEnd) say(r *pb.WatchResponse) {
	r.Header = &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: end.revision}
	end.stream.Receive(r)
}

// take puts the engine's requests on the wire, and reports whether any are there.
func (end *farEnd) take() bool {
	end.unread = end.stream.Take(end.unread)
	return len(end.unread) > 0
}

// serve answers creates and cancels until there are none.
func (end *farEnd) serve() {
	refuse := func(reason string) {
		end.say(&pb.WatchResponse{WatchId: wire.NoID, Created: true, Canceled: true, CancelReason: reason})
	}
	for end.take() {
		r := end.unread[0]
		switch end.unread = end.unread[1:]; {
		case r.Kind == wire.Progress:
			end.asked++
		case r.Kind == wire.Cancel:
			delete(end.watches, r.ID)
			end.say(&pb.WatchResponse{WatchId: r.ID, Canceled: true})
		case r.Start < 0:
			refuse(rpctypes.ErrCompacted.Error())
		case end.refusal != nil:
			refuse(end.refusal.Error())
		case end.watches[r.ID] != "":
			refuse(wire.DuplicateIDReason)
		default:
			end.watches[r.ID] = r.Spec.Key
			end.say(&pb.WatchResponse{WatchId: r.ID, Created: true})
		}
	}
}

// progress answers the progress requests that are due.
func (end *farEnd) progress() {
	end.stream.Tick()
	for end.serve(); end.asked > 0; end.asked-- {
		end.say(&pb.WatchResponse{WatchId: wire.NoID})
	}
}

func (end *farEnd) event(key string, revision int64) {
	for id, watched := range end.watches {
		if watched == key {
			end.say(&pb.WatchResponse{WatchId: id, Events: []*mvccpb.Event{{Kv: &mvccpb.KeyValue{ModRevision: revision}}}})
		}
	}
}

// caughtUpReplay has "other" on the live stream, and on the catch-up stream a replay of "k"
// whose heir has yet to be sent.
func caughtUpReplay(t *testing.T) (st *stage, other, replay *orderSink) {
	st = newStage(t)
	other = st.watch("other", 0)
	st.ends[0].serve()
	replay = st.watch("k", 2)
	st.ends[1].serve()
	st.ends[1].event("k", st.revision)
	return st, other, replay
}

// crossedHandOvers retires the live stream while the replay's heir is on its way there, so
// that the catch-up stream becomes the live one. Then it cancels the last watch.
func crossedHandOvers(t *testing.T) *stage {
	st, other, replay := caughtUpReplay(t)
	live, catchUp := st.ends[0], st.ends[1]
	require.True(t, live.take())
	st.engine.Cancel(&other.sub)
	live.stream.HandOver()
	catchUp.progress()
	st.settle()
	st.engine.Cancel(&replay.sub)
	st.settle()
	return st
}

func TestNoStreamOutlivesTheLastWatchAfterCrossedHandOvers(t *testing.T) {
	c := crossedHandOvers(t).config.Counters
	require.Zero(t, c.Watches)
	require.Zero(t, c.Streams, "Close waits for every stream")
}

func TestADisconnectAfterCrossedHandOversDoesNotPanic(t *testing.T) {
	for _, end := range crossedHandOvers(t).ends {
		require.NotPanics(t, end.stream.Disconnect)
	}
}

func TestAStreamThatBecomesLiveLeavesNoHeirBehind(t *testing.T) {
	st, _, _ := caughtUpReplay(t)
	live := st.ends[0]
	live.serve()

	// The token lapses, and the only watch of the next live stream is cancelled.
	live.refusal = rpctypes.ErrGRPCInvalidAuthToken
	brief := st.watch("brief", 0)
	live.serve()
	st.engine.Cancel(&brief.sub)

	st.settle()
	for _, end := range st.ends {
		end.stream.Refresh()
	}
	st.settle()
	require.Equal(t, 1, st.serverWatches("k"))
}

func TestAnHeirHoldsLittleWhileTheOldStreamIsHeldUp(t *testing.T) {
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	st, _, _ := caughtUpReplay(t)
	live := st.ends[0]
	st.revision++
	live.serve()

	before := heap()
	for id, key := range live.watches {
		for i := 0; key == "k" && i < 400; i++ {
			st.revision++
			kv := &mvccpb.KeyValue{ModRevision: st.revision, Value: make([]byte, 256<<10)}
			live.say(&pb.WatchResponse{WatchId: id, Events: []*mvccpb.Event{{Kv: kv}}})
		}
	}
	require.Less(t, heap()-before, int64(32<<20), "no budget counts these bytes")
	runtime.KeepAlive(st)
}

package delivery

import (
	"context"
	"math"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// fanOut is a hub with twins of one key, whose server is played by the test. It must be used in
// a synctest bubble.
type fanOut struct {
	*Hub
	config   engine.Config
	stream   *engine.Stream
	logs     *observer.ObservedLogs
	id       int64
	revision int64 // 1 before the first write
	channels []clientv3.WatchChan
}

func (f *fanOut) Start(s *engine.Stream, _ engine.Driver) engine.Driver { f.stream = s; return f }
func (f *fanOut) Idle()                                                 {}
func (f *fanOut) Wake()                                                 {}
func (f *fanOut) Connected() string                                     { return "" }
func (f *fanOut) TickIn(time.Duration)                                  {}
func (f *fanOut) Turn(time.Duration) time.Duration                      { return 0 }
func (f *fanOut) Stop(error)                                            {}

// newFanOut opens a watch for each context.
func newFanOut(t *testing.T, budget int64, contexts []context.Context) *fanOut {
	core, logs := observer.New(zap.WarnLevel)
	reporter := report.New(zap.New(core), nil)
	t.Cleanup(reporter.Close)
	f := &fanOut{Hub: NewHub(Config{Reporter: reporter, Budget: budget}), logs: logs, revision: 1, channels: make([]clientv3.WatchChan, len(contexts))}
	t.Cleanup(f.Close)
	f.lanes.bulk = make([]lane, 4) // whatever the number of cores
	f.config = engine.Config{Share: true, Jobs: engine.Jobs{Slice: 1 << 30}}
	e := engine.New(&f.config, f)
	engines := func(context.Context, string) *engine.Engine { return e }

	var calls sync.WaitGroup
	for i, ctx := range contexts {
		calls.Go(func() { f.channels[i] = f.Watch(ctx, engines, "", clientcompat.Watch{Spec: wire.Spec{Key: "k"}}) })
	}
	synctest.Wait()
	f.locked(func() {
		f.stream.Take(nil)
		f.receive(&pb.WatchResponse{WatchId: wire.NoID, Created: true, Canceled: true, CancelReason: rpctypes.ErrCompacted.Error()})
		f.id = f.stream.Take(nil)[0].ID
		f.receive(&pb.WatchResponse{WatchId: f.id, Created: true})
	})
	calls.Wait()
	return f
}

func sameContext(t *testing.T, n int) []context.Context {
	contexts := make([]context.Context, n)
	for i := range contexts {
		contexts[i] = t.Context()
	}
	return contexts
}

func (f *fanOut) locked(do func()) {
	f.Lock()
	defer f.Unlock()
	do()
}

func (f *fanOut) receive(r *pb.WatchResponse) {
	r.Header = &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: f.revision}
	f.stream.Receive(r)
}

// write sends one response with n revisions. The mutex must be held.
func (f *fanOut) write(n int) {
	r := &pb.WatchResponse{WatchId: f.id}
	for range n {
		f.revision++
		r.Events = append(r.Events, &mvccpb.Event{Kv: &mvccpb.KeyValue{Key: []byte("k"), ModRevision: f.revision}})
	}
	f.receive(r)
}

// readAll reads ch to its end. It returns the revision of each event, and 0 for an error.
func readAll(ch clientv3.WatchChan) (got []int64) {
	for r := range ch {
		for _, ev := range r.Events {
			got = append(got, ev.Kv.ModRevision)
		}
		if r.Err() != nil {
			got = append(got, 0)
		}
	}
	return got
}

func TestALargeFanOutKeepsEachWatchInOrderWhileOthersAreCancelled(t *testing.T) {
	const twins, writes, cancelsPerWrite = 3*Slice + 7, 40, 8
	synctest.Test(t, func(t *testing.T) {
		contexts := sameContext(t, twins)
		cancels := make([]context.CancelFunc, writes*cancelsPerWrite)
		for i := range cancels {
			contexts[i], cancels[i] = context.WithCancel(t.Context())
		}
		f := newFanOut(t, 0, contexts)
		got := make([][]int64, twins)
		var consumers sync.WaitGroup
		for i, ch := range f.channels {
			consumers.Go(func() { got[i] = readAll(ch) })
		}

		var want []int64
		for i := range writes {
			f.locked(func() {
				// They expire on other goroutines, as soon as the pass rests.
				for _, cancel := range cancels[i*cancelsPerWrite:][:cancelsPerWrite] {
					cancel()
				}
				f.write(1)
			})
			want = append(want, f.revision)
		}
		f.locked(func() { f.receive(&pb.WatchResponse{WatchId: f.id, Canceled: true}) })
		consumers.Wait()

		for i := range got {
			if i >= len(cancels) {
				require.Equal(t, append(want, 0), got[i], "every event, and then the error")
			} else if len(got[i]) > 0 {
				require.Equal(t, want[:min(len(got[i]), writes)], got[i], "the first events, and no error")
			}
		}
		f.Close()
		held, _ := f.Backlog()
		require.Zero(t, held)
	})
}

// No errand is run while the mutex is held, so these pile up before any lane begins.
func TestErrandsThatPileUpAreRunInOrderForEachWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFanOut(t, 0, sameContext(t, stride+maxExpress))
		f.config.Jobs.Slice = math.MaxInt
		var want []int64
		f.locked(func() {
			for range 20 {
				f.write(1)
				want = append(want, f.revision)
			}
			f.receive(&pb.WatchResponse{WatchId: f.id, Canceled: true})
		})
		for _, ch := range f.channels {
			require.Equal(t, append(want, 0), readAll(ch))
		}
	})
}

func TestAWatchThatIsClosedWithAnErrandWaitingClosesAfterIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFanOut(t, 0, sameContext(t, 1))
		f.locked(func() {
			f.write(1)
			// This is what a cancel does when it gets the mutex before the lane does.
			wt := f.scopes.Values()[0].watches.Front()
			wt.engine.Cancel(&wt.subscriber)
			wt.close()
			f.leave(wt)
		})
		require.Equal(t, []int64{f.revision}, readAll(f.channels[0]))
	})
}

func TestAReceiverWaitsUntilTheLanesHaveCaughtUpWithIt(t *testing.T) {
	const twins = 1024
	synctest.Test(t, func(t *testing.T) {
		f := newFanOut(t, 1, sameContext(t, twins)) // a spent budget keeps the copies small
		f.config.Jobs.Slice = math.MaxInt
		f.lanes.bulk = f.lanes.bulk[:1]
		f.locked(func() { f.write(16 * maxBulkWeight / twins) })
		var weight int
		f.locked(func() { weight = f.lanes.weight })
		require.LessOrEqual(t, weight, maxBulkWeight)
	})
}

func TestCancellingManyWatchesLetsGoOfTheMutexAfterEachSlice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFanOut(t, 0, sameContext(t, 2*Slice+1))
		scopes := f.scopes.Values()
		for _, left := range []int{Slice + 1, 1, 0} {
			scopes, _ = f.cancelSlice(scopes, nil)
			require.Equal(t, left, f.config.Counters.Watches)
		}
	})
}

package scenario

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/watchstream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A flawed Watcher is watchstream with a fault planted in it.
type flawed struct {
	clientv3.Watcher
	// forward returns what to deliver in place of the survivor's response number n.
	forward func(n int, resp clientv3.WatchResponse) []clientv3.WatchResponse
	// leak keeps cancels from the server.
	leak  bool
	calls atomic.Int64
}

func (f *flawed) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	if f.leak {
		ctx = context.WithoutCancel(ctx)
	}
	in := f.Watcher.Watch(ctx, key, opts...)
	if survivor := f.calls.Add(1) == 1; !survivor || f.forward == nil {
		return in
	}
	out := make(chan clientv3.WatchResponse)
	go func() {
		defer close(out)
		n := 0
		for resp := range in {
			n++
			for _, resp := range f.forward(n, resp) {
				out <- resp
			}
		}
	}()
	return out
}

// install connects r's client and puts f before it.
func (f *flawed) install(t *testing.T, r *rig) {
	t.Helper()
	require.NoError(t, r.connect(nil))
	f.Watcher, r.subject, r.watcher = r.subject, f, f
	t.Cleanup(func() { require.NoError(t, f.Close()) })
}

// conductOnOneMember runs a load on watchstream, with a hang timeout of a second.
func conductOnOneMember(t *testing.T, p result.Parameters, load func(*rig) error) result.Run {
	t.Helper()
	p.Prefix, p.HangTimeout = "/", result.InMillis(time.Second)
	r := newRig(t.Context(), Spec{Client: result.Watchstream, Transport: result.InProcess, Parameters: p}, func(result.Progress) {})
	defer r.dismantle()
	return r.conduct(Scenario{run: load})
}

// judge runs the probes on f until the survivor has been written to a number of times.
func judge(t *testing.T, f *flawed) result.Run {
	t.Helper()
	return conductOnOneMember(t, result.Parameters{}, func(r *rig) error {
		f.install(t, r)
		r.record.measure()
		if err := r.startProbes(); err != nil {
			return err
		}
		return r.await("", func() int { return 100 - int(r.written.Load()) }, neverCame)
	})
}

// at delivers the survivor's third response as change says, and the others as they are.
func at(change func(clientv3.WatchResponse) []clientv3.WatchResponse) *flawed {
	return &flawed{forward: func(n int, resp clientv3.WatchResponse) []clientv3.WatchResponse {
		if n == 3 {
			return change(resp)
		}
		return []clientv3.WatchResponse{resp}
	}}
}

func TestALostEventFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		run := judge(t, at(func(clientv3.WatchResponse) []clientv3.WatchResponse { return nil }))
		require.Equal(t, result.Fail, run.Verdict)
		require.Positive(t, run.Lost)
		require.Contains(t, run.Reason, "was skipped")
	})
}

func TestARepeatedEventFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		run := judge(t, at(func(resp clientv3.WatchResponse) []clientv3.WatchResponse {
			return []clientv3.WatchResponse{resp, resp}
		}))
		require.Equal(t, result.Fail, run.Verdict)
		require.Positive(t, run.Repeated)
	})
}

func TestOneWatchThatFallsSilentFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		run := judge(t, &flawed{forward: func(int, clientv3.WatchResponse) []clientv3.WatchResponse { return nil }})
		require.Equal(t, result.Fail, run.Verdict)
		require.Contains(t, run.Reason, "fell silent")
		require.Positive(t, run.Lost)
	})
}

func TestASlowDeliveryPassesAndIsMeasured(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const delay = 300 * time.Millisecond
		run := judge(t, at(func(resp clientv3.WatchResponse) []clientv3.WatchResponse {
			time.Sleep(delay)
			return []clientv3.WatchResponse{resp}
		}))
		require.Equal(t, result.Pass, run.Verdict, run.Reason)
		require.GreaterOrEqual(t, run.Delivery.Max, result.InMillis(delay))
	})
}

func TestWatchersLeftOnTheServerFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		run := judge(t, &flawed{leak: true})
		require.Equal(t, result.Fail, run.Verdict)
		require.Contains(t, run.Reason, "that nobody wanted")
	})
}

// A muteServer never opens a stream, so a Watcher over it has goroutines and no watchers.
type muteServer struct{}

func (muteServer) Watch(ctx context.Context, _ ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestGoroutinesThatOutliveTheWatcherFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stray := watchstream.NewFromWatchClient(muteServer{})
		defer func() { require.NoError(t, stray.Close()) }()
		go stray.Watch(t.Context(), "key")

		run := judge(t, &flawed{})
		require.Equal(t, result.Fail, run.Verdict)
		require.Contains(t, run.Reason, "outlived the Watcher")
		require.NotEmpty(t, run.Goroutines)
	})
}

func TestASeedFixesTheFaultsAndTheyNeverOverlap(t *testing.T) {
	const length = 10 * time.Minute
	blows := schedule(7, length)
	require.Equal(t, blows, schedule(7, length))
	require.NotEqual(t, blows, schedule(8, length))
	kinds, healed := map[int]bool{}, time.Duration(0)
	for _, b := range blows {
		require.Greater(t, b.from, healed)
		require.LessOrEqual(t, b.until, length)
		kinds[b.injury], healed = true, b.until
	}
	require.Len(t, kinds, len(injuries))
}

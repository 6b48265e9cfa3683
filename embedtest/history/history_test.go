package history_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/embedtest/history"
)

func randomKey(rng *rand.Rand) string { return fmt.Sprintf("p/%d", rng.IntN(12)) }

func randomWrite(rng *rand.Rand) clientv3.Op {
	key, value := randomKey(rng), fmt.Sprint(rng.Int())
	switch rng.IntN(8) {
	case 0:
		return clientv3.OpDelete(key)
	case 1:
		return clientv3.OpDelete(key, clientv3.WithPrefix())
	case 2:
		return clientv3.OpPut(key, "", clientv3.WithIgnoreValue())
	case 3:
		return clientv3.OpPut("elsewhere", value)
	case 4:
		nested := clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpGet(key), clientv3.OpDelete("p/1", clientv3.WithPrefix())}, nil)
		return clientv3.OpTxn(
			[]clientv3.Cmp{clientv3.Compare(clientv3.Version(key), "=", 0)},
			[]clientv3.Op{clientv3.OpPut(key, value), clientv3.OpPut("p/x", value)},
			[]clientv3.Op{nested, clientv3.OpPut("p/y", value)})
	default:
		return clientv3.OpPut(key, value)
	}
}

func randomWatch(rng *rand.Rand) (string, []clientv3.OpOption) {
	var opts []clientv3.OpOption
	for _, opt := range []clientv3.OpOption{
		clientv3.WithPrefix(), clientv3.WithFilterPut(), clientv3.WithFilterDelete(),
		clientv3.WithCreatedNotify(), clientv3.WithRev(2),
	} {
		if rng.IntN(3) == 0 {
			opts = append(opts, opt)
		}
	}
	return randomKey(rng), opts
}

func TestLoadTheStockClientOnRealEtcdIsClean(t *testing.T) {
	if testing.Short() {
		t.Skip("a load test")
	}
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		cli := c.Client()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		var readers, workers sync.WaitGroup
		defer readers.Wait()
		defer cancel()
		h, err := history.New(ctx, cli, "p/")
		require.NoError(t, err)
		open := func(ctx context.Context, key string, opts ...clientv3.OpOption) {
			w := h.Watch(ctx, cli, key, opts...)
			readers.Go(func() { _ = w.Drain() })
		}
		open(ctx, "p/", clientv3.WithPrefix(), clientv3.WithPrevKV())
		open(ctx, "p/5", clientv3.WithFromKey(), clientv3.WithPrevKV())

		for seed := range uint64(4) {
			workers.Go(func() {
				rng := rand.New(rand.NewPCG(seed, seed))
				for i := range 150 {
					kv := clientv3.KV(cli)
					if i%10 == 0 {
						kv = timingOut{cli, rng.IntN(2) == 0}
					}
					_, _ = h.KV(kv).Do(ctx, randomWrite(rng)) // a failed write is part of the run
					if i%5 == 0 {
						watchCtx, cancel := context.WithCancel(ctx)
						key, opts := randomWatch(rng)
						open(watchCtx, key, opts...)
						if i%2 == 0 {
							cancel()
						}
						t.Cleanup(cancel)
					}
					if i%50 == 0 {
						assert.NoError(t, h.Sync(ctx))
					}
				}
			})
		}
		workers.Wait()
		_, err = cli.Put(ctx, "somebody else's", "v")
		require.NoError(t, err)
		// Wait waits only for keys under the prefix, so one of those must follow.
		_, err = h.KV(cli).Put(ctx, "p/z", "v")
		require.NoError(t, err)

		require.NoError(t, h.Wait(ctx))
		report := h.Report()
		require.Equal(t, 122, report.Watches)
		require.Greater(t, report.Events, 1000)
		require.Equal(t, 1, report.Unverified, "the open-ended watch sees one key outside the prefix")
	})
}

func TestRealProgressNoticesAreHonest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(t, history.WithStrictOpening())
		cli := r.cluster.Client()
		w := r.Watch(t.Context(), cli, "p/a")
		for range 5 {
			r.put("p/a")
			r.put("p/b")
			w.Record(<-w.Chan())
			require.NoError(t, cli.RequestProgress(t.Context()))
			notice := <-w.Chan()
			require.True(t, notice.IsProgressNotify())
			w.Record(notice)
		}
		require.Empty(t, r.verdict())
	})
}

func TestWaitReportsAWatchBehindABlackHole(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(t)
		link, err := r.cluster.Member(0).NewLink()
		require.NoError(t, err)
		cli, err := r.cluster.NewClient(embedtest.Via(link.Endpoint()))
		require.NoError(t, err)
		w := r.Watch(t.Context(), cli, "p/a")
		link.Blackhole()
		r.put("p/a")
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		require.ErrorContains(t, r.Wait(ctx), "1 lost")

		link.Heal()
		w.Record(<-w.Chan())
		require.Empty(t, r.verdict(), "it came after all")
	})
}

// afterGet calls then once each read has been answered.
type afterGet struct {
	clientv3.KV
	then func()
}

func (kv *afterGet) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	defer kv.then()
	return kv.KV.Get(ctx, key, opts...)
}

func TestADeadlineThatWaitSharesWithAWatchExcusesNoLoss(t *testing.T) {
	cli := embedtest.Start(t).Client()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	store := &afterGet{cli, func() {}}
	h, err := history.New(ctx, store, "p/")
	require.NoError(t, err)
	h.Watch(ctx, mute{}, "p/a")
	_, err = h.KV(cli).Put(ctx, "p/a", "v")
	require.NoError(t, err)

	store.then = cancel
	require.ErrorContains(t, h.Wait(ctx), "1 lost")
}

// hanging blocks each write until its context ends.
type hanging struct {
	clientv3.KV
	begun chan<- struct{}
}

func (kv hanging) Do(ctx context.Context, _ clientv3.Op) (clientv3.OpResponse, error) {
	close(kv.begun)
	<-ctx.Done()
	return clientv3.OpResponse{}, ctx.Err()
}

func TestWaitDoesNotPassARunThatItCouldNotCheck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRun(t)
		begun := make(chan struct{})
		go func() { _, _ = r.KV(hanging{begun: begun}).Put(t.Context(), "p/a", "v") }()
		<-begun
		r.put("p/b")
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		require.ErrorContains(t, r.Wait(ctx), "a write has not returned")

		require.NoError(t, r.cluster.Client().Close())
		require.ErrorContains(t, r.Wait(ctx), "read the store's revision")
	})
}

func TestForgetLetsGoOfFinishedWatches(t *testing.T) {
	r := newRun(t)
	ctx, cancel := context.WithCancel(t.Context())
	finished, open := weak.Make(r.Watch(ctx, mute{}, "p/a")), weak.Make(r.watch())
	cancel()
	r.Forget(0)
	runtime.GC()
	require.Nil(t, finished.Value())
	require.NotNil(t, open.Value())
	require.Equal(t, 2, r.Report().Watches)
}

func benchmarkHistory(b *testing.B) (*history.History, clientv3.KV) {
	cli := embedtest.Start(b).InProcessClient()
	h, err := history.New(b.Context(), cli, "p/")
	require.NoError(b, err)
	b.ReportAllocs()
	return h, h.KV(cli)
}

func BenchmarkWatch(b *testing.B) {
	h, _ := benchmarkHistory(b)
	for b.Loop() {
		h.Watch(b.Context(), mute{}, "p/a")
	}
}

// One operation is a write and its delivery to 5,000 watches.
func BenchmarkFanOut(b *testing.B) {
	h, kv := benchmarkHistory(b)
	watches := make([]*history.Watch, 5000)
	for i := range watches {
		watches[i] = h.Watch(b.Context(), mute{}, "p/a")
	}
	for b.Loop() {
		resp, err := kv.Put(b.Context(), "p/a", secret)
		require.NoError(b, err)
		delivered := events(put("p/a", resp.Header.Revision))
		for _, w := range watches {
			w.Record(delivered)
		}
	}
	require.NoError(b, h.Wait(b.Context()))
}

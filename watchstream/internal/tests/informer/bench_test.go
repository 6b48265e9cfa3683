package informer

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// BenchmarkInformer uses keys of 16 bytes with values of 100, on one member in
// this process, over TCP.
func BenchmarkInformer(b *testing.B) {
	for _, n := range []int{10_000, 100_000} {
		b.Run(fmt.Sprintf("keys=%d", n), func(b *testing.B) {
			f := newFixture(b, embedtest.Start(b))
			f.ctx = b.Context()
			var ops []clientv3.Op
			for i := range n {
				ops = append(ops, put(fmt.Sprintf("%014d", i), strings.Repeat("v", 100)))
			}
			for batch := range slices.Chunk(ops, 128) {
				f.write(batch...)
			}
			cli := f.client(ours)
			b.Run("sync", func(b *testing.B) { benchmarkSync(b, cli, n) })
			b.Run("get", func(b *testing.B) { benchmarkGets(b, f, cli) })
		})
	}
}

func benchmarkSync(b *testing.B, cli *clientv3.Client, keys int) {
	var s *informer.Snapshot
	for b.Loop() {
		inf, err := informer.New(b.Context(), cli, prefix)
		require.NoError(b, err)
		s, err = inf.Snapshot(b.Context(), informer.Stale())
		require.NoError(b, err)
		inf.Stop()
	}
	// The heap is etcd's too, so this measures what dropping the copy frees.
	held := liveHeap()
	require.Equal(b, keys, s.Len())
	s = nil
	b.ReportMetric((held-liveHeap())/float64(keys), "B/key")
}

func liveHeap() float64 {
	for range 3 { // sync.Pools take two collections to empty.
		runtime.GC()
	}
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func benchmarkGets(b *testing.B, f *fixture, cli *clientv3.Client) {
	const key = prefix + "00000000005000"
	proxy, err := f.cluster.NewProxy()
	require.NoError(b, err)
	inf, proxied := f.start(cli), f.start(f.client(ours, embedtest.Via(proxy.Endpoint())))
	defer inf.Stop()
	defer proxied.Stop()

	direct := func() bool {
		resp, err := cli.Get(f.ctx, key)
		return err == nil && len(resp.Kvs) == 1
	}
	from := func(inf *informer.Informer, opts ...informer.ReadOption) func() bool {
		return func() bool {
			_, found, err := inf.Get(f.ctx, key, opts...)
			return err == nil && found
		}
	}
	idle := func(name string, get func() bool) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if !get() {
					b.Fatal("the key was not read")
				}
			}
		})
	}
	// The worst case: before each read, an untimed write outside the prefix.
	moving := func(name string, get func() bool) {
		b.Run(name+"-after-write", func(b *testing.B) {
			var reading time.Duration
			for b.Loop() {
				f.write(elsewhere)
				began := time.Now()
				require.True(b, get())
				reading += time.Since(began)
			}
			b.ReportMetric(float64(reading)/float64(b.N), "ns/op")
		})
	}
	idle("stale", from(inf, informer.Stale()))
	idle("direct", direct)
	idle("consistent", from(inf))
	moving("direct", direct)
	moving("consistent", from(inf))
	moving("proxied", from(proxied))

	for _, c := range []struct {
		name string
		get  func() bool
	}{{"direct", direct}, {"consistent", from(inf)}} {
		b.Run(c.name+"-64-readers", func(b *testing.B) {
			b.SetParallelism(max(1, 64/runtime.GOMAXPROCS(0)))
			b.RunParallel(func(pb *testing.PB) {
				for pb.Next() {
					if !c.get() {
						b.Error("the key was not read")
					}
				}
			})
		})
	}
}

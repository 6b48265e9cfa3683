package bench

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// BenchmarkProxyRestart restarts a proxy while the keys of its clients are written. It has the proxy in the
// clients' process, where its address outlasts it.
func BenchmarkProxyRestart(b *testing.B) {
	const clients, keys, writePeriod = 2000, 10, 50 * time.Millisecond
	s := startServer(b)
	p := proxy.Start(b, []string{s.near}, serve.ProxyConfig{})
	ctx, cancel := context.WithTimeout(b.Context(), 5*time.Minute) // a lost event would be awaited for ever
	defer cancel()

	var consumers sync.WaitGroup
	var resumed atomic.Int64
	fleet := make([]*clientv3.Client, clients)
	var restarted atomic.Int64 // a revision that only the second proxy has seen
	spread(clients, 32, func(i int) {
		fleet[i] = s.dial(stock, p.Endpoint)
		for k := range keys {
			ch := fleet[i].Watch(ctx, key(k))
			consumers.Go(func() { followVersions(b, ch, &restarted, &resumed) })
		}
	})
	steady := s.tell("count")

	writes := 0
	write := func() int64 {
		resp, err := s.store.Put(ctx, key(writes%keys), value)
		require.NoError(b, err)
		writes++
		return resp.Header.Revision
	}
	for range keys {
		write()
	}
	start := time.Now()
	p.Restart(ctx, func() { restarted.Store(write()) })
	peak := 0
	for next := start; resumed.Load() < clients*keys || s.tell("count") > steady; time.Sleep(2 * time.Millisecond) {
		require.NoError(b, ctx.Err())
		peak = max(peak, s.tell("count"))
		if time.Now().After(next) {
			write()
			next = time.Now().Add(writePeriod)
		}
	}
	took := time.Since(start)
	spread(clients, 32, func(i int) { _ = fleet[i].Close() })
	consumers.Wait()

	samples[time.Duration]{watchproxy: {took}}.addRow(fmt.Sprintf("Restart under %d clients that watch %d busy keys", clients, keys), short)
	samples[int]{watchproxy: {steady}}.addRow("  watchers on etcd before", strconv.Itoa)
	samples[int]{watchproxy: {peak}}.addRow("  at the peak", strconv.Itoa)
}

// followVersions checks that ch has every version of a new key once, and counts it as resumed at its first
// event from the revision restarted on.
func followVersions(b *testing.B, ch clientv3.WatchChan, restarted, resumed *atomic.Int64) {
	version, counted := int64(0), false
	for resp := range ch {
		for _, ev := range resp.Events {
			version++
			assert.Equal(b, version, ev.Kv.Version)
			if from := restarted.Load(); !counted && from > 0 && ev.Kv.ModRevision >= from {
				counted = true
				resumed.Add(1)
			}
		}
	}
}

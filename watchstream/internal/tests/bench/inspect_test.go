package bench

import (
	"context"
	"net/http"
	"net/http/httptest"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inspect"
)

// BenchmarkInspect loads the page again and again. Each load is one pass of Watches.
func BenchmarkInspect(b *testing.B) {
	const watches, loads = 1_000_000, 5
	s := startServer(b)
	cli := s.dial(shared, s.near)
	defer s.hangUp(cli)
	cancels := make([]context.CancelFunc, watches)
	spread(watches, callers, func(i int) {
		var ctx context.Context
		ctx, cancels[i] = context.WithCancel(context.Background())
		cli.Watch(ctx, key(i))
	})
	defer runtime.KeepAlive(cancels)
	runtime.GC()

	handler := inspect.Handler(watchstream.WatcherOf(cli))
	var took time.Duration
	var before, after runtime.MemStats
	load := func(int) {
		page := httptest.NewRecorder()
		handler.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/", nil))
		if page.Code != http.StatusOK {
			b.Error(page.Body)
		}
	}
	busy := s.worstWait(cli, func() { took = spread(loads, 1, load) })
	idle := s.worstWait(cli, func() { time.Sleep(took) })
	runtime.ReadMemStats(&before)
	load(0)
	runtime.ReadMemStats(&after)
	require.Less(b, after.TotalAlloc-before.TotalAlloc, uint64(4*mib))

	addRow("Inspect 1,000,000 watches: one page", "", short(took/loads), "")
	addRow("  worst wait of another watch", "", short(busy), "")
	addRow("  and for as long with no page", "", short(idle), "")
}

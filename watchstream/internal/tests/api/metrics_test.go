package api

import (
	"context"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/metrics"
)

func newWatcher(t *testing.T, c *embedtest.Cluster, opts ...watchstream.Option) *watchstream.Watcher {
	t.Helper()
	w, err := watchstream.New(c.Client(), opts...)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, w.Close()) })
	return w
}

func scrape(t *testing.T, c prometheus.Collector) map[string]float64 {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	require.NoError(t, registry.Register(c))
	families, err := registry.Gather()
	require.NoError(t, err)
	values := map[string]float64{}
	for _, f := range families {
		for _, m := range f.GetMetric() {
			name := f.GetName()
			for _, label := range m.GetLabel() {
				require.Contains(t, []string{"reason", "member", "health"}, label.GetName())
				name += " " + label.GetValue()
			}
			values[name] = m.GetGauge().GetValue() + m.GetCounter().GetValue()
		}
	}
	return values
}

func TestScrapesFollowTheWatcher(t *testing.T) {
	t.Parallel()
	w := newWatcher(t, embedtest.Start(t))
	c := metrics.NewCollector(w)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	w.Watch(t.Context(), "a")
	w.Watch(t.Context(), "b")
	twin := w.Watch(ctx, "b")

	got := scrape(t, c)
	require.Equal(t, 3.0, got["watchstream_watches"])
	require.Equal(t, 2.0, got["watchstream_feeds"])
	require.Equal(t, 1.0, got["watchstream_streams"])

	cancel()
	<-twin
	got = scrape(t, c)
	require.Equal(t, 2.0, got["watchstream_watches"])
	require.Equal(t, 1.0, got["watchstream_cancels_coalesced_total"])

	require.NoError(t, w.Close())
	require.Zero(t, scrape(t, c)["watchstream_watches"])
}

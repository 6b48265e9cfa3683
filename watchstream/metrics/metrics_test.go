package metrics

import (
	"context"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func newWatcher(t *testing.T) *watchstream.Watcher {
	t.Helper()
	w, err := watchstream.New(embedtest.Start(t).Client())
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
		require.Len(t, f.GetMetric(), 1)
		m := f.GetMetric()[0]
		require.Empty(t, m.GetLabel())
		values[f.GetName()] = m.GetGauge().GetValue() + m.GetCounter().GetValue()
	}
	return values
}

func TestScrapesFollowTheWatcher(t *testing.T) {
	w := newWatcher(t)
	c := NewCollector(w)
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

func TestEveryFieldOfStatsHasOneMetricOfItsKind(t *testing.T) {
	for field := range reflect.TypeFor[watchstream.Stats]().Fields() {
		var stats watchstream.Stats
		want := prometheus.GaugeValue
		if v := reflect.ValueOf(&stats).Elem().FieldByIndex(field.Index); v.CanUint() {
			want = prometheus.CounterValue
			v.SetUint(1)
		} else {
			v.SetInt(1)
		}
		var kinds []prometheus.ValueType
		for _, m := range all {
			if m.value(stats) == 1 {
				kinds = append(kinds, m.kind)
			}
		}
		require.Equal(t, []prometheus.ValueType{want}, kinds, field.Name)
	}
}

func TestNamesPassPromlint(t *testing.T) {
	problems, err := testutil.CollectAndLint(NewCollector(newWatcher(t)))
	require.NoError(t, err)
	require.Empty(t, problems)
}

func TestTwoWatchersShareARegistryUnderALabel(t *testing.T) {
	registry := prometheus.NewPedanticRegistry()
	for _, name := range []string{"config", "locks"} {
		labelled := prometheus.WrapRegistererWith(prometheus.Labels{"watcher": name}, registry)
		require.NoError(t, labelled.Register(NewCollector(newWatcher(t))))
	}
	n, err := testutil.GatherAndCount(registry, "watchstream_watches")
	require.NoError(t, err)
	require.Equal(t, 2, n)
}

func TestANilWatcherFailsToRegister(t *testing.T) {
	require.ErrorIs(t, prometheus.NewRegistry().Register(NewCollector(nil)), errNoWatcher)
}

func TestTheManualNamesExactlyTheMetricsThatExist(t *testing.T) {
	page, err := os.ReadFile("../../docs/metrics.md")
	require.NoError(t, err)
	exported := scrape(t, NewCollector(newWatcher(t)))
	for name := range exported {
		require.True(t, strings.Contains(string(page), "| `"+name+"` |"), "%s is not in the table", name)
	}
	for _, name := range regexp.MustCompile(`watchstream_\w+`).FindAllString(string(page), -1) {
		require.Contains(t, exported, name)
	}
}

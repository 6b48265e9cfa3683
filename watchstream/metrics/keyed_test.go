package metrics_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/keyed"
	"github.com/watchstream/etcdwatch/watchstream/metrics"
)

func TestADispatchersStatsAreExported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, err := keyed.New(keyed.Config[error]{
			Handle:  func(_ context.Context, _ string, outcome error) error { return outcome },
			OnError: func(string, error, error) {},
			Retry:   &keyed.Retry{},
		})
		require.NoError(t, err)
		down := errors.New("down")
		for key, outcomes := range map[string][]error{
			"a": {nil, nil, nil, nil, keyed.Permanent(down), keyed.Permanent(down)},
			"b": {down, nil, nil, nil, nil, nil},
		} {
			for _, outcome := range outcomes {
				require.NoError(t, d.Submit(t.Context(), key, outcome))
				require.NoError(t, d.SubmitAfter(key, outcome, time.Hour))
			}
		}
		synctest.Wait()

		registry := prometheus.NewPedanticRegistry()
		require.NoError(t, registry.Register(metrics.NewKeyedCollector(d)))
		families, err := registry.Gather()
		require.NoError(t, err)
		got := map[string]float64{}
		for _, f := range families {
			m := f.GetMetric()[0]
			got[f.GetName()[len("watchstream_keyed_"):]] = m.GetGauge().GetValue() + m.GetCounter().GetValue()
		}
		require.Equal(t, map[string]float64{
			"pending_events": 5, "running_handlers": 0, "retrying_keys": 1, "delayed_events": 12, "blocked_events": 0,
			"handled_total": 4, "failures_total": 3, "retries_total": 0, "gave_up_total": 2, "replaced_total": 0,
		}, got)
		problems, err := promlint.NewWithMetricFamilies(families).Lint()
		require.NoError(t, err)
		require.Empty(t, problems)
		_, err = d.Stop(t.Context())
		require.Error(t, err)
	})
}

func TestANilDispatcherCannotBeRegistered(t *testing.T) {
	require.ErrorContains(t, prometheus.NewRegistry().Register(metrics.NewKeyedCollector[int](nil)), "the Dispatcher is nil")
}

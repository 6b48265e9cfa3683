package embedtest

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
)

// watcherGauge finds etcd's private gauge by offering the registry a double.
// Reading it directly is cheap enough to poll, which gathering all metrics is not.
var watcherGauge = sync.OnceValues(func() (prometheus.Gauge, error) {
	const name = "etcd_debugging_mvcc_watcher_total"
	double := prometheus.NewGauge(prometheus.GaugeOpts{Name: name, Help: "Total number of watchers."})
	var taken prometheus.AlreadyRegisteredError
	switch err := prometheus.Register(double); {
	case err == nil:
		prometheus.Unregister(double)
	case errors.As(err, &taken):
		if gauge, ok := taken.ExistingCollector.(prometheus.Gauge); ok {
			return gauge, nil
		}
	}
	return nil, fmt.Errorf("etcd's gauge %s is not in prometheus.DefaultRegisterer", name)
})

// Watchers returns the number of watches that the servers hold.
//
// etcd keeps one count for the whole process, so it includes the watches of any
// other cluster that is running. A test that relies on it must not be parallel.
func (c *Cluster) Watchers() int {
	gauge, _ := watcherGauge() // New has seen it succeed
	var m dto.Metric
	_ = gauge.Write(&m) // a gauge's Write cannot fail
	return int(m.GetGauge().GetValue())
}

// WaitWatchers waits until [Cluster.Watchers] is exactly n.
func (c *Cluster) WaitWatchers(ctx context.Context, n int) error {
	if n < 0 {
		return fmt.Errorf("embedtest: WaitWatchers(%d): the count cannot be negative", n)
	}
	return failed(fmt.Sprintf("wait for %d watchers", n), c.poll(ctx, func() error {
		if got := c.Watchers(); got != n {
			return fmt.Errorf("there are %d", got)
		}
		return nil
	}))
}

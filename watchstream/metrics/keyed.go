package metrics

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watchstream/etcdwatch/watchstream/keyed"
)

var errNoDispatcher = errors.New("metrics: the Dispatcher is nil: pass the result of keyed.New")

// NewKeyedCollector returns a collector that reads d's Stats once per scrape. Its
// metrics' names start with "watchstream_keyed_". To export several Dispatchers,
// tell them apart with [prometheus.WrapRegistererWith]. If d is nil, registering
// it fails.
func NewKeyedCollector[E any](d *keyed.Dispatcher[E]) prometheus.Collector {
	return keyedCollector[E]{d}
}

type keyedCollector[E any] struct{ dispatcher *keyed.Dispatcher[E] }

func (c keyedCollector[E]) Describe(descs chan<- *prometheus.Desc) {
	if c.dispatcher == nil {
		descs <- prometheus.NewInvalidDesc(errNoDispatcher)
		return
	}
	prometheus.DescribeByCollect(c, descs)
}

func (c keyedCollector[E]) Collect(samples chan<- prometheus.Metric) {
	send := func(name, help string, kind prometheus.ValueType, value float64) {
		samples <- prometheus.MustNewConstMetric(prometheus.NewDesc("watchstream_keyed_"+name, help, nil, nil), kind, value)
	}
	const now, total = prometheus.GaugeValue, prometheus.CounterValue
	s := c.dispatcher.Stats()
	send("pending_events", "Events that wait for their first attempt.", now, float64(s.Pending))
	send("running_handlers", "Handlers that are running.", now, float64(s.Running))
	send("retrying_keys", "Keys whose oldest event waits to be retried.", now, float64(s.Retrying))
	send("delayed_events", "Events from SubmitAfter that have not yet joined their key's queue.", now, float64(s.Delayed))
	send("blocked_events", "Events that wait for room under MaxPending.", now, float64(s.Blocked))
	send("handled_total", "Attempts that succeeded.", total, float64(s.Handled))
	send("failures_total", "Attempts that returned an error or panicked.", total, float64(s.Failures))
	send("retries_total", "Attempts that were not an event's first.", total, float64(s.Retries))
	send("gave_up_total", "Events that failed and will not be retried any more.", total, float64(s.GaveUp))
	send("replaced_total", "Events that a later one replaced under Window.", total, float64(s.Replaced))
}

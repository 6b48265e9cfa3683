// Package informermetrics exports an informer's [informer.Status] to Prometheus.
// It is a package of its own so that informer does not link Prometheus, and
// watchstream/metrics does not link the informer.
package informermetrics

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watchstream/etcdwatch/watchstream/informer"
)

var errNoInformer = errors.New("informermetrics: the Informer is nil: pass the result of informer.New, or the Informer field of a Typed")

// NewCollector returns a collector that reads inf's Status once per scrape. Its
// metrics' names start with "watchstream_informer_". To export several informers,
// tell them apart with [prometheus.WrapRegistererWith]. If inf is nil, registering
// it fails.
func NewCollector(inf *informer.Informer) prometheus.Collector { return collector{inf} }

type collector struct{ informer *informer.Informer }

func (c collector) Describe(descs chan<- *prometheus.Desc) {
	if c.informer == nil {
		descs <- prometheus.NewInvalidDesc(errNoInformer)
		return
	}
	prometheus.DescribeByCollect(c, descs)
}

func (c collector) Collect(samples chan<- prometheus.Metric) {
	gauge := func(name, help string, value float64) {
		samples <- prometheus.MustNewConstMetric(prometheus.NewDesc("watchstream_informer_"+name, help, nil, nil), prometheus.GaugeValue, value)
	}
	s := c.informer.Status()
	var lastContact float64
	if !s.LastContact.IsZero() {
		lastContact = float64(s.LastContact.UnixMilli()) / 1000
	}
	gauge("synced", "1 once the first list is complete.", oneIf(s.Synced))
	gauge("stalled", "1 while the informer is failing or stopped, so that its copy may be out of date.", oneIf(s.LastError != nil))
	gauge("revision", "The revision of the local copy.", float64(s.Revision))
	gauge("keys", "Keys in the local copy.", float64(s.Keys))
	gauge("invalid_keys", "Keys whose values do not decode.", float64(s.InvalidKeys))
	gauge("last_contact_timestamp_seconds", "When etcd last answered other than with an error, or 0.", lastContact)
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

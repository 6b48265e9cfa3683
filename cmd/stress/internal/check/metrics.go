package check

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

var (
	passed   = newDesc("passed", "Whether the last check found no failure.")
	writes   = newDesc("writes", "Writes of the last check. Without any, events went unchecked.")
	finished = newDesc("timestamp_seconds", "When the last check ended.")
	up       = newDesc("endpoint_up", "Whether watches work at the endpoint.", "endpoint")
	failed   = newDesc("endpoint_failure", "1 for the cause of the endpoint's failure.", "endpoint", "cause")
	behind   = newDesc("endpoint_revisions_behind", "Revisions that the endpoint lacked.", "endpoint")
	opened   = newDesc("endpoint_open_seconds", "Time to open a watch.", "endpoint")
	event    = newDesc("endpoint_event_seconds", "Longest time from a write to its event.", "endpoint")
)

func newDesc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("watchstream_check_"+name, help, labels, nil)
}

// Metrics is a collector of the last check alone, so the series of a member that was removed go with it.
// The zero value has none.
type Metrics struct {
	last atomic.Pointer[endedCheck]
}

type endedCheck struct {
	result.Check
	at time.Time
}

// Set shows a check that has just ended.
func (m *Metrics) Set(found result.Check) { m.last.Store(&endedCheck{found, time.Now()}) }

// Describe implements [prometheus.Collector].
func (m *Metrics) Describe(ch chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{passed, writes, finished, up, failed, behind, opened, event} {
		ch <- desc
	}
}

// Collect implements [prometheus.Collector].
func (m *Metrics) Collect(ch chan<- prometheus.Metric) {
	last := m.last.Load()
	if last == nil {
		return
	}
	gauge := func(desc *prometheus.Desc, value float64, labels ...string) {
		ch <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
	}
	gauge(passed, oneIf(last.Passed()))
	gauge(writes, float64(last.Writes))
	gauge(finished, float64(last.at.Unix()))
	for _, e := range last.Endpoints {
		name := terminal.Printable(e.Endpoint) // a label must be UTF-8, and this may come from a member list
		if e.Verdict != result.Skipped {
			gauge(up, oneIf(e.Verdict == result.Pass), name)
		}
		if e.Cause != "" {
			gauge(failed, 1, name, string(e.Cause))
		}
		if e.Behind != nil {
			gauge(behind, float64(*e.Behind), name)
		}
		if e.Open != nil {
			gauge(opened, e.Open.Duration().Seconds(), name)
		}
		if e.Event != nil {
			gauge(event, e.Event.Duration().Seconds(), name)
		}
	}
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

// Package metrics exports a Watcher's [watchstream.Stats] to Prometheus. It is a
// package of its own so that watchstream does not link Prometheus.
//
// Every name starts with "watchstream_", and no label grows with keys, watches or
// clients. To export several Watchers, tell them apart with [prometheus.WrapRegistererWith].
package metrics

import (
	"errors"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watchstream/etcdwatch/watchstream"
)

var errNoWatcher = errors.New("metrics: the Watcher is nil: pass the result of watchstream.New, or of WatcherOf for a client from NewClient")

type metric struct {
	desc  *prometheus.Desc
	kind  prometheus.ValueType
	value func(watchstream.Stats) float64
}

var all = []metric{
	gauge("watches", "Watches that have neither ended nor been cancelled.",
		func(s watchstream.Stats) int { return s.Watches }),
	gauge("paused_watches", "Watches that are paused until their backlog has been read.",
		func(s watchstream.Stats) int { return s.PausedWatches }),
	gauge("feeds", "Watches on the server. Identical watches share one.",
		func(s watchstream.Stats) int { return s.Feeds }),
	gauge("streams", "gRPC streams that are open or being opened.",
		func(s watchstream.Stats) int { return s.Streams }),
	gauge("stalled_streams", "Streams that are not working and have no better endpoint.",
		func(s watchstream.Stats) int { return s.StalledStreams }),
	gauge("members", "Members or proxies that the client's endpoints lead to.",
		func(s watchstream.Stats) int { return s.Members }),
	gauge("unwell_members", "Members that are unreachable, silent, without a leader, behind the others, defragmenting, of another cluster, or learners.",
		func(s watchstream.Stats) int { return s.UnwellMembers }),
	gauge("queued_requests", "Creates and cancels that wait to be sent.",
		func(s watchstream.Stats) int { return s.QueueDepth }),
	gauge("queued_requests_peak", "The most creates and cancels that have waited at once.",
		func(s watchstream.Stats) int { return s.QueuePeak }),
	gauge("backlog_bytes", "Size of the responses that wait for their consumers.",
		func(s watchstream.Stats) int64 { return s.BacklogBytes }),
	gauge("backlog_peak_bytes", "The largest that the backlog has been.",
		func(s watchstream.Stats) int64 { return s.BacklogPeakBytes }),
	gauge("oldest_unread_seconds", "How long the oldest response that no consumer has taken has waited.",
		func(s watchstream.Stats) float64 { return s.OldestUnread.Seconds() }),
	counter("delivered_events_total", "Events, counted once for each watch that was given them.",
		func(s watchstream.Stats) uint64 { return s.EventsDelivered }),
	counter("cancels_sent_total", "Cancel requests sent to the server.",
		func(s watchstream.Stats) uint64 { return s.CancelsSent }),
	counter("cancels_coalesced_total", "Cancellations that needed no request.",
		func(s watchstream.Stats) uint64 { return s.CancelsCoalesced }),
	counter("reconnects_total", "Times that a stream was given up and opened again.",
		func(s watchstream.Stats) uint64 { return s.Reconnects }),
	counter("stalls_total", "Times that a stream was found not to be working.",
		func(s watchstream.Stats) uint64 { return s.Stalls }),
	counter("pauses_total", "Times that a watch was paused because of its backlog.",
		func(s watchstream.Stats) uint64 { return s.Pauses }),
	counter("second_attempts_total", "Reads, logins and lease renewals that were sent again because the first attempt was held up.",
		func(s watchstream.Stats) uint64 { return s.SecondAttempts }),
}

func gauge[N int | int64 | float64](name, help string, field func(watchstream.Stats) N) metric {
	return metric{describe(name, help), prometheus.GaugeValue, func(s watchstream.Stats) float64 { return float64(field(s)) }}
}

func counter(name, help string, field func(watchstream.Stats) uint64) metric {
	return metric{describe(name, help), prometheus.CounterValue, func(s watchstream.Stats) float64 { return float64(field(s)) }}
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("watchstream_"+name, help, labels, nil)
}

// NewCollector returns a collector that reads w's Stats once per scrape, so that
// the metrics of a scrape agree with each other. It starts no goroutine, and goes
// on reporting after w is closed. If w is nil, registering it fails.
func NewCollector(w *watchstream.Watcher) prometheus.Collector { return collector{w} }

type collector struct{ watcher *watchstream.Watcher }

func (c collector) Describe(descs chan<- *prometheus.Desc) {
	if c.watcher == nil {
		descs <- prometheus.NewInvalidDesc(errNoWatcher)
		return
	}
	for _, m := range all {
		descs <- m.desc
	}
	descs <- endedWatches
	descs <- memberHealth
}

func (c collector) Collect(samples chan<- prometheus.Metric) {
	stats := c.watcher.Stats()
	for _, m := range all {
		samples <- prometheus.MustNewConstMetric(m.desc, m.kind, m.value(stats))
	}
	c.collectEndedWatches(samples)
	c.collectMemberHealth(samples)
}

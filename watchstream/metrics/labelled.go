package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watchstream/etcdwatch/watchstream/internal/core"
	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover"
)

var (
	endedWatches = describe("ended_watches_total", "Watches that have ended with an error, by its kind.", "reason")
	memberHealth = describe("member_health", "1 for each member, with its present health.", "member", "health")
)

func (c collector) collectEndedWatches(samples chan<- prometheus.Metric) {
	counts, _ := (*core.Watcher)(c.watcher).Hub().Endings()
	for reason, n := range counts {
		samples <- prometheus.MustNewConstMetric(endedWatches, prometheus.CounterValue, float64(n), delivery.Reason(reason).String())
	}
}

func (c collector) collectMemberHealth(samples chan<- prometheus.Metric) {
	// Endpoints that differ only in their scheme have one name, and a repeated series would fail the scrape.
	seen := make(map[string]bool)
	for _, m := range (*core.Watcher)(c.watcher).Pool().Router.(*failover.Client).Survey() {
		if name := strings.ToValidUTF8(m.Endpoint, "?"); !seen[name] {
			seen[name] = true
			samples <- prometheus.MustNewConstMetric(memberHealth, prometheus.GaugeValue, 1, name, m.Symptom.String())
		}
	}
}

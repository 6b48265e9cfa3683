package metrics_test

import (
	"context"
	"fmt"
	"log"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/metrics"
)

func ExampleNewCollector() {
	cluster, err := embedtest.New()
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = cluster.Close() }()

	w, err := watchstream.New(cluster.Client())
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = w.Close() }()

	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(w))

	w.Watch(context.Background(), "config")

	families, err := registry.Gather()
	if err != nil {
		log.Panic(err)
	}
	for _, f := range families {
		if f.GetName() == "watchstream_watches" {
			fmt.Println(f.GetName(), f.GetMetric()[0].GetGauge().GetValue())
		}
	}
	// Output: watchstream_watches 1
}

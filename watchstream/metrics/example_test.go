package metrics_test

import (
	"log"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/metrics"
)

func ExampleNewCollector() {
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: []string{"localhost:2379"}})
	if err != nil {
		log.Panic(err)
	}
	defer cli.Close() //nolint:errcheck // an example

	prometheus.MustRegister(metrics.NewCollector(watchstream.WatcherOf(cli)))
	http.Handle("/metrics", promhttp.Handler())
}

package informermetrics_test

import (
	"context"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/watchstream/etcdwatch/watchstream/informer"
	"github.com/watchstream/etcdwatch/watchstream/informer/informermetrics"
	"github.com/watchstream/etcdwatch/watchstream/informer/internal/still"
)

func ExampleNewCollector() {
	ctx := context.Background()
	cli := still.Client(map[string]string{"/pods/web": "running"}) // in place of a real client
	pods, err := informer.New(ctx, cli, "/pods/")
	if err != nil {
		panic(err)
	}
	defer pods.Stop()
	if err := pods.WaitSynced(ctx); err != nil {
		panic(err)
	}

	// The label tells this informer from the program's others.
	registry := prometheus.NewRegistry()
	prometheus.WrapRegistererWith(prometheus.Labels{"informer": "pods"}, registry).MustRegister(informermetrics.NewCollector(pods))

	families, err := registry.Gather()
	if err != nil {
		panic(err)
	}
	for _, family := range families {
		fmt.Println(family.GetName(), family.GetMetric()[0].GetGauge().GetValue() > 0)
	}
	// Output:
	// watchstream_informer_invalid_keys false
	// watchstream_informer_keys true
	// watchstream_informer_last_contact_timestamp_seconds true
	// watchstream_informer_revision true
	// watchstream_informer_stalled false
	// watchstream_informer_synced true
}

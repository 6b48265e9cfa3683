package main

import (
	"context"
	"errors"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/informer"
	"github.com/watchstream/etcdwatch/watchstream/informer/informermetrics"
	"github.com/watchstream/etcdwatch/watchstream/keyed"
	"github.com/watchstream/etcdwatch/watchstream/metrics"
)

// run is the glue: typed objects, an index, retries, readiness, metrics and
// shutdown. The end of ctx begins the shutdown. The informer outlives ctx,
// because the handlers still read from it while the queue drains.
func run(ctx context.Context, cli *clientv3.Client, listener net.Listener) error {
	indexes := informer.Indexes[claim]{"port": func(c claim) []string { return []string{strconv.Itoa(c.Port)} }}
	claims, err := informer.NewTyped(context.WithoutCancel(ctx), cli, claimPrefix, informer.JSON[claim], indexes)
	if err != nil {
		return err
	}
	defer claims.Stop()
	queue, err := keyed.New(keyed.Config[informer.TypedChange[claim]]{
		Handle: func(ctx context.Context, key string, _ informer.TypedChange[claim]) error {
			return reconcile(ctx, cli, claims, key)
		},
		Retry:  &keyed.Retry{},
		Window: time.Millisecond, // Only a key's latest state matters.
	})
	if err != nil {
		return err
	}

	registry, mux := prometheus.NewRegistry(), http.NewServeMux()
	registry.MustRegister(informermetrics.NewCollector(claims.Informer), metrics.NewKeyedCollector(queue))
	mux.Handle("/metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.Handle("/readyz", informer.ReadyHandler(claims.Informer))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }()
	defer func() { _ = server.Close() }()

	if _, err = keyed.FromChanges(ctx, queue, claims.Changes(ctx)); ctx.Err() != nil {
		err = nil // This is the shutdown that was asked for.
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	_, unfinished := queue.Stop(grace)
	return errors.Join(err, unfinished)
}

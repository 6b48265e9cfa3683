package main

import (
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inspect"
	"github.com/watchstream/etcdwatch/watchstream/metrics"
)

// readyTimeout is within the second that Kubernetes gives a probe by default.
const readyTimeout = 900 * time.Millisecond

// learnerPause is the wait before asking again when a learner has answered, and another member may yet.
const learnerPause = 50 * time.Millisecond

// newWebServer returns the server of --metrics-addr. The proxy is not ready once ctx has ended.
func newWebServer(ctx context.Context, cli *clientv3.Client, calls prometheus.Collector) *http.Server {
	w := watchstream.WatcherOf(cli)
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.NewCollector(w), calls, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.Handle("GET /debug/watches", inspect.Handler(w))
	mux.Handle("GET /{$}", http.RedirectHandler("/debug/watches", http.StatusFound))
	mux.Handle("GET /livez", probe(func(context.Context) error { return nil }))
	// A cluster without a leader still serves watches and stale reads, so the proxy stays in rotation.
	mux.Handle("GET /readyz", probe(func(request context.Context) error {
		if ctx.Err() != nil {
			return errors.New("draining")
		}
		request, cancel := context.WithTimeout(request, readyTimeout)
		defer cancel()
		return ping(request, cli)
	}))
	return &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
}

// probe answers 200, or 503 with the reason.
type probe func(context.Context) error

func (p probe) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if err := p(r.Context()); err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	_, _ = io.WriteString(w, "ok\n")
}

// ping returns nil if a voting member answers before ctx ends.
func ping(ctx context.Context, cli *clientv3.Client) error {
	for {
		err := pingOnce(ctx, cli)
		if err == nil || err.Error() != rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner) {
			return err
		}
		select {
		case <-time.After(learnerPause):
		case <-ctx.Done():
			return err
		}
	}
}

// pingOnce makes a call that needs no login. As a stream, its failure is not logged by etcd's client.
func pingOnce(ctx context.Context, cli *clientv3.Client) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := healthpb.NewHealthClient(cli.ActiveConnection()).Watch(ctx, &healthpb.HealthCheckRequest{}, grpc.WaitForReady(true))
	if err == nil {
		_, err = stream.Recv()
	}
	if err == nil || status.Code(err) == codes.Unimplemented {
		return nil
	}
	return errors.New(status.Convert(err).Message())
}

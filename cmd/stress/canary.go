package main

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/check"
	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// runCanary checks until it is interrupted. Nothing that it finds ends it.
func (c *checkCommand) runCanary(ctx context.Context, once func() result.Session) error {
	var metrics check.Metrics
	served := make(chan error, 1)
	if c.metricsAddr != "" {
		l, err := terminal.Listen("--metrics-addr", c.metricsAddr, false)
		if err != nil {
			return err
		}
		web := newMetricsServer(&metrics)
		defer func() { _ = web.Close() }()
		go func() { served <- web.Serve(l) }()
		fmt.Fprintf(os.Stderr, "Serving http://%s/metrics\n", l.Addr())
	}

	ticker := time.NewTicker(c.every)
	defer ticker.Stop()
	for shown := ""; ; {
		s := once()
		if ctx.Err() != nil {
			return errInterrupted
		}
		metrics.Set(*s.Check)
		if c.output.report != "" {
			if err := c.output.writeReport(s); err != nil {
				fmt.Fprintln(os.Stderr, "stress:", terminal.Printable(err.Error()))
			}
		}
		// A person wants to hear of changes, and a program of every check.
		if now := outline(*s.Check); now != shown || c.output.isJSON() {
			if shown != "" && !c.output.isJSON() {
				fmt.Println()
			}
			if err := c.output.print(s); err != nil {
				return terminal.Exit(terminal.Failed, err)
			}
			shown = now
		}

		select {
		case <-ticker.C:
		case err := <-served:
			return terminal.Exit(terminal.Failed, fmt.Errorf("--metrics-addr: %w", err))
		case <-ctx.Done():
			return errInterrupted
		}
	}
}

// outline is a check without its figures, which differ every time.
func outline(found result.Check) string {
	var b strings.Builder
	fmt.Fprintln(&b, found.Passed(), found.Writes > 0)
	for _, e := range found.Endpoints {
		fmt.Fprintln(&b, e.Endpoint, e.Verdict, e.Cause)
	}
	return b.String()
}

func newMetricsServer(metrics *check.Metrics) *http.Server {
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	return &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
}

package target

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/watchstream/etcdwatch/cmd/internal/terminal"
)

const (
	watcherMetric = "etcd_debugging_mvcc_watcher_total"
	maxPageBytes  = 16 << 20
)

// A Gauge reads the number of watchers from the /metrics page of each endpoint.
type Gauge struct {
	client *http.Client
	pages  []string
}

// NewGauge returns a gauge that talks to config's endpoints and nothing else.
func NewGauge(config Config) (*Gauge, error) {
	tlsConfig, err := config.TLS()
	if err != nil {
		return nil, err
	}
	g := &Gauge{client: &http.Client{
		Transport:     &http.Transport{TLSClientConfig: tlsConfig, DisableCompression: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Timeout:       config.CommandTimeout,
	}}
	scheme := "http"
	if tlsConfig != nil {
		scheme = "https"
	}
	for _, endpoint := range config.Endpoints {
		_, address := terminal.SplitScheme(endpoint)
		g.pages = append(g.pages, scheme+"://"+address+"/metrics")
	}
	return g, nil
}

// Watchers returns the sum over all endpoints, other clients' watches included.
func (g *Gauge) Watchers(ctx context.Context) (int, error) {
	total := 0
	for _, page := range g.pages {
		n, err := g.read(ctx, page)
		if err != nil {
			return 0, err
		}
		total += n
	}
	return total, nil
}

// Close closes the gauge's connections.
func (g *Gauge) Close() { g.client.CloseIdleConnections() }

func (g *Gauge) read(ctx context.Context, page string) (int, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, page, nil)
	if err != nil {
		return 0, err
	}
	resp, err := g.client.Do(req)
	if err != nil {
		return 0, err
	}
	defer func() { _ = resp.Body.Close() }()
	body := io.LimitReader(resp.Body, maxPageBytes)
	// A page that is read to its end leaves the connection fit for the next.
	defer func() { _, _ = io.Copy(io.Discard, body) }()
	for lines := bufio.NewScanner(body); lines.Scan(); {
		if value, ok := strings.CutPrefix(lines.Text(), watcherMetric+" "); ok {
			n, err := strconv.ParseFloat(value, 64)
			return int(n), err
		}
	}
	return 0, fmt.Errorf("%s has no %s", page, watcherMetric)
}

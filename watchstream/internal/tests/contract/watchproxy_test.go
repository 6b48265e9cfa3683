package contract

import (
	"context"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// throughWatchproxy has eachTarget put our proxy in front of every real server.
func throughWatchproxy() {
	servers = slices.DeleteFunc(servers, func(s server) bool { return s.name == "inprocess" || s.name == "proxy" })
	for i := range servers {
		servers[i].proxied = true
	}
}

// TestChaosThroughWatchproxy adds drains and crashes of the proxy, and faults on the way to it.
func TestChaosThroughWatchproxy(t *testing.T) {
	if os.Getenv("WATCHPROXY") == "" {
		t.Skip("see make test-proxy")
	}
	for _, who := range []maker{byStock, byNew} {
		t.Run(string(who), func(t *testing.T) {
			runChaos(t, func(c *chaos, endpoints []string) {
				front := proxy.Start(t, endpoints, serve.ProxyConfig{}, restless...)
				link := newLink(t, front.Endpoint)
				cli, err := c.cluster.NewClient(via(link.Endpoint())...)
				require.NoError(t, err)
				if who == byNew {
					install(t, cli, restless...)
				} else {
					c.stormSize = 200 // it opens one watch per round trip
				}
				var earlier watchstream.Stats // of the proxies that have been replaced
				c.watcher, c.stats = cli.Watcher, func() watchstream.Stats {
					s := front.Watcher.Stats()
					s.Reconnects += earlier.Reconnects
					s.CancelsCoalesced += earlier.CancelsCoalesced
					return s
				}
				c.faults = append(c.faults, func(c *chaos, rng *rand.Rand) {
					for _, drain := range []time.Duration{patience, 0} {
						ctx, cancel := context.WithTimeout(t.Context(), drain)
						earlier = c.stats()
						front.Restart(ctx, func() { time.Sleep(time.Duration(rng.IntN(500)) * time.Millisecond) })
						cancel()
						time.Sleep(time.Second)
					}
				}, func(_ *chaos, rng *rand.Rand) {
					link.Blackhole()
					outage(rng)
					link.Heal()
				})
			})
		})
	}
}

package contract

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// wideAndQuiet is a watch of /p/, and one of /p/quiet that was opened after it.
type wideAndQuiet struct {
	link        *embedtest.Link
	tap         wiretap
	wide, quiet clientv3.WatchChan
	endWide     context.CancelFunc
}

func watchWideAndQuiet(t *testing.T, m maker, c *embedtest.Cluster, opts ...embedtest.ClientOption) *wideAndQuiet {
	x := &wideAndQuiet{link: newLink(t, c.Member(0).Endpoint())}
	cli := m.client(t, configOf(c, append(opts, embedtest.Via(x.link.Endpoint()), x.tap.option)...))
	ctx, cancel := context.WithCancel(t.Context())
	x.wide, x.endWide = cli.Watch(ctx, "/p/", clientv3.WithPrefix()), cancel
	x.quiet = cli.Watch(t.Context(), "/p/quiet")
	rev := put(t, c.Client(), "/p/quiet", "")
	expect(t, x.wide, rev)
	expect(t, x.quiet, rev)
	return x
}

// etcd gives each watcher 1,000 revisions of its own events at a time, so a quiet one is back at once.
func TestLoadAQuietWatchOutlivesACompactionWhileAWiderOneCatchesUp(t *testing.T) {
	underLoad(t)
	each(t, stockAndNew, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		x := watchWideAndQuiet(t, m, c)
		x.link.Blackhole()
		flood(t, c.Client(), "/p/busy", 7000, 0)
		x.link.Drop()
		x.link.Heal()
		for n := 0; n < 3000; {
			n += len(next(t, x.wide).Events)
		}
		drain(x.wide)
		compact(t, c)
		expect(t, x.quiet, put(t, c.Client(), "/p/quiet", ""))
	})
}

func TestAWideWatchThatEndsInAnOutageIsNotFetchedAfterIt(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndNew, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		x := watchWideAndQuiet(t, m, c)
		x.link.Blackhole()
		x.endWide()
		fillStore(c, "/p/busy", 200, kib)
		rev := put(t, c.Client(), "/p/quiet", "")
		x.link.Drop()
		x.link.Heal()
		expect(t, x.quiet, rev)
		require.Zero(t, x.tap.valueBytes.Load(), "bytes that nobody watches")
	})
}

// etcd answers no progress request while a watcher is behind, as that of a range too busy for its link always is.
func TestEndingAWideWatchThatIsTooBusyForItsLinkStopsItsEvents(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndNew, func(t *testing.T, m maker) {
		const size, writes = 512, 2000
		c := embedtest.Start(t)
		x := watchWideAndQuiet(t, m, c)
		drain(x.wide)
		x.link.SetRate(32 * kib)
		fillStore(c, "/p/busy", writes, size)
		x.endWide()
		time.Sleep(time.Second) // for the cancel to reach the server
		fillStore(c, "/p/busy", writes, size)
		rev := put(t, c.Client(), "/p/quiet", "")
		x.link.SetRate(64 << 20)
		expect(t, x.quiet, rev)
		got := x.tap.valueBytes.Load() / size
		t.Logf("%d values came", got)
		require.LessOrEqual(t, got, int64(writes), "values came that were written after the watch had ended")
	})
}

func TestQuietKeysOutliveABusyPrefixThatFallsBehindAndIsCompacted(t *testing.T) {
	t.Parallel()
	eachCase(t, []string{"stock", "ours", watchproxy}, func(t *testing.T, client string) {
		c := embedtest.Start(t)
		link := newLink(t, c.Member(0).Endpoint())
		m, endpoint := byStock, link.Endpoint()
		switch client {
		case "ours":
			m = byNew
		case watchproxy:
			endpoint = proxy.Start(t, []string{endpoint}, serve.ProxyConfig{}).Endpoint
		}
		cli := m.client(t, configOf(c, embedtest.Via(endpoint)))
		drain(cli.Watch(t.Context(), "/p/", clientv3.WithPrefix()))
		quiet := make([]clientv3.WatchChan, 5)
		for i := range quiet {
			quiet[i] = cli.Watch(t.Context(), fmt.Sprint("/p/quiet", i))
		}

		link.Blackhole()
		fillStore(c, "/p/busy", 600, 4*kib)
		compact(t, c)
		link.Heal()
		for i, ch := range quiet {
			expect(t, ch, put(t, c.Client(), fmt.Sprint("/p/quiet", i), ""))
		}
	})
}

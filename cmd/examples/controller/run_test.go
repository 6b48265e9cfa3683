package main

import (
	"context"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience only turns a hang into a failure.
const patience = 5 * time.Minute

// A rig is a running controller, on a link to a cluster of its own.
type rig struct {
	*testing.T
	cluster *embedtest.Cluster
	link    *embedtest.Link
	kv      *gatedKV
	url     string
	// shutDown ends run's context, and result waits for run.
	shutDown func()
	result   func() error
}

// A gatedKV can hold back the controller's puts.
type gatedKV struct {
	clientv3.KV
	// held, once set, makes puts wait until it is closed.
	held atomic.Pointer[chan struct{}]
	puts atomic.Int64
}

func (g *gatedKV) Put(ctx context.Context, key, value string, opts ...clientv3.OpOption) (*clientv3.PutResponse, error) {
	g.puts.Add(1)
	if released := g.held.Load(); released != nil {
		<-*released
	}
	return g.KV.Put(ctx, key, value, opts...)
}

func start(t *testing.T) *rig {
	cluster := embedtest.Start(t)
	link, err := cluster.Member(0).NewLink()
	require.NoError(t, err)
	cfg := cluster.ClientConfig()
	cfg.Endpoints = []string{link.Endpoint()}
	cli, err := watchstream.NewClient(cfg)
	require.NoError(t, err)
	kv := &gatedKV{KV: cli.KV}
	cli.KV = kv
	listener, err := embedtest.Listen()
	require.NoError(t, err)

	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- run(ctx, cli, listener) }()
	r := &rig{
		T: t, cluster: cluster, link: link, kv: kv, url: "http://" + listener.Addr().String(),
		shutDown: cancel, result: sync.OnceValue(func() error { return <-done }),
	}
	t.Cleanup(func() {
		_ = r.result()
		_ = cli.Close()
	})
	r.awaitPage("/readyz", "ok\n")
	return r
}

func (r *rig) claim(name, value string) {
	_, err := r.cluster.Client().Put(r.Context(), claimPrefix+name, value)
	require.NoError(r, err)
}

func (r *rig) withdraw(name string) {
	_, err := r.cluster.Client().Delete(r.Context(), claimPrefix+name)
	require.NoError(r, err)
}

// awaitGrants waits until the grants are exactly these, each as "name=port".
func (r *rig) awaitGrants(want ...string) {
	r.Helper()
	require.EventuallyWithT(r, func(t *assert.CollectT) {
		resp, err := r.cluster.Client().Get(r.Context(), grantPrefix, clientv3.WithPrefix())
		require.NoError(t, err)
		var got []string
		for _, kv := range resp.Kvs {
			got = append(got, strings.TrimPrefix(string(kv.Key), grantPrefix)+"="+string(kv.Value))
		}
		require.Equal(t, want, got)
	}, patience, 250*time.Millisecond)
}

func dial(ctx context.Context, _, addr string) (net.Conn, error) { return embedtest.Dial(ctx, addr) }

// awaitPage waits until a page matches a regular expression.
func (r *rig) awaitPage(path, pattern string) {
	r.Helper()
	browser := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
	require.EventuallyWithT(r, func(t *assert.CollectT) {
		resp, err := browser.Get(r.url + path)
		require.NoError(t, err)
		defer func() { _ = resp.Body.Close() }()
		body, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		require.Regexp(t, pattern, string(body))
	}, patience, 250*time.Millisecond)
}

func TestItCatchesUpAfterADroppedLinkAndACompactionDuringAnOutage(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := start(t)
		r.claim("db", `{"port": 5432}`)
		r.claim("web", `{"port": 80}`)
		r.awaitGrants("db=5432", "web=80")

		r.link.Drop()
		r.claim("web", `{"port": 443}`)
		r.awaitGrants("db=5432", "web=443")

		r.link.Blackhole()
		r.withdraw("db")
		r.claim("mail", `{"port": 24}`)
		r.claim("mail", `{"port": 25}`)
		_, err := r.cluster.Compact(r.Context())
		require.NoError(t, err)
		r.link.Drop()
		r.link.Heal()
		r.awaitGrants("mail=25", "web=443")
	})
}

func TestItIsNotReadyDuringAnOutage(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := start(t)
		r.claim("web", `{"port": 80}`)
		r.awaitGrants("web=80")

		r.link.Blackhole()
		r.awaitPage("/readyz", "no answer")
		r.awaitPage("/metrics", "watchstream_informer_stalled 1\n")
		r.link.Heal()
		r.awaitPage("/readyz", "ok\n")
	})
}

func TestAFailingClaimIsRetriedAndHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := start(t)
		r.claim("web", `{"port": 80}`)
		r.claim("rival", `{"port": 80}`)
		r.awaitPage("/metrics", "watchstream_keyed_retries_total [1-9]")
		r.claim("db", `{"port": 5432}`)
		r.awaitGrants("db=5432", "web=80")

		r.withdraw("web") // No event names the rival: only a retry can grant it.
		r.awaitGrants("db=5432", "rival=80")
	})
}

func TestAClaimThatDoesNotDecodeKeepsItsGrantUntilItIsDeleted(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := start(t)
		r.claim("web", `{"port": 80}`)
		r.awaitGrants("web=80")

		r.claim("web", `{"port": eighty}`)
		r.awaitPage("/metrics", "(?s)watchstream_informer_invalid_keys 1\n.*watchstream_keyed_gave_up_total 1\n")
		r.claim("db", `{"port": 5432}`)
		r.awaitGrants("db=5432", "web=80")
		r.awaitPage("/readyz", "ok\n")

		r.withdraw("web")
		r.awaitGrants("db=5432")
	})
}

func TestShutdownFinishesTheWorkThatWasAccepted(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := start(t)
		released := make(chan struct{})
		r.kv.held.Store(&released)
		r.claim("web", `{"port": 80}`)
		require.Eventually(t, func() bool { return r.kv.puts.Load() == 1 }, patience, time.Millisecond)
		r.claim("web", `{"port": 443}`)
		r.awaitPage("/metrics", "watchstream_keyed_pending_events 1\n")

		r.shutDown()
		close(released)
		require.NoError(t, r.result())
		r.awaitGrants("web=443")
	})
}

func TestShutdownReportsWorkThatStillFails(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := start(t)
		r.claim("web", `{"port": 80}`)
		r.claim("rival", `{"port": 80}`)
		r.awaitPage("/metrics", "watchstream_keyed_failures_total [1-9]")
		r.shutDown()
		require.ErrorContains(t, r.result(), "1 to be retried")
	})
}

func TestTheGlueIsUnder40Lines(t *testing.T) {
	source, err := os.ReadFile("run.go")
	require.NoError(t, err)
	_, glue, found := strings.Cut(string(source), "\nfunc run(")
	require.True(t, found)
	require.Less(t, strings.Count(glue, "\n"), 40)
}

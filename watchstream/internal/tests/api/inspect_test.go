package api

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inspect"
)

type inspection struct {
	Members []struct{ Endpoint, Health string }
	Streams []struct{ Member, State, Role string }
	Watches []struct{ Key, Kind, State string }
}

func fetch(t require.TestingT, w *watchstream.Watcher, query string) string {
	recorder := httptest.NewRecorder()
	inspect.Handler(w).ServeHTTP(recorder, httptest.NewRequest(http.MethodGet, "/?"+query, nil))
	require.Equal(t, http.StatusOK, recorder.Code)
	return recorder.Body.String()
}

func inspectJSON(t require.TestingT, w *watchstream.Watcher, query string) (got inspection) {
	require.NoError(t, json.Unmarshal([]byte(fetch(t, w, "format=json&"+query)), &got))
	return got
}

func TestThePageShowsKeysAsTextAndNoSecret(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const hostile, binary = `"><script>alert(1)</script>`, "/bin/\x00\xff\x1b"
		c := embedtest.Start(t)
		w := newWatcher(t, c)
		ctx := metadata.AppendToOutgoingContext(t.Context(), "token", "secret-token", "secret-name", "x")
		w.Watch(ctx, hostile, clientv3.WithPrefix())
		w.Watch(ctx, "/idle", clientv3.WithRange("/j"))
		unread := w.Watch(t.Context(), binary)
		put(t, c, binary, "secret-value", 1)
		eventually(t, func(t *assert.CollectT) { assert.Len(t, unread, 1) })

		eventually(t, func(t *assert.CollectT) {
			got := inspectJSON(t, w, "")
			require.Equal(t, []struct{ Key, Kind, State string }{
				{`/bin/\x00\xff\x1b`, "key", "connected"}, {hostile, "prefix", "connected"}, {"/idle", "range", "connected"},
			}, got.Watches)
			stream := struct{ Member, State, Role string }{c.Member(0).Endpoint(), "connected", "live"}
			require.Equal(t, []struct{ Member, State, Role string }{stream, stream}, got.Streams)
		})
		limited := inspectJSON(t, w, "limit=1")
		require.Len(t, limited.Watches, 1)
		require.Len(t, limited.Streams, 1)
		for _, prefix := range []string{"/bin/\x00\xff", `/bin/\x00\xff`, hostile} {
			require.Len(t, inspectJSON(t, w, "prefix="+url.QueryEscape(prefix)).Watches, 1)
		}

		for _, query := range []string{"", "format=json", "prefix=" + url.QueryEscape(hostile)} {
			body := fetch(t, w, query)
			require.Contains(t, body, "alert(1)")
			require.NotContains(t, body, "<script")
			require.NotContains(t, body, "secret")
			require.Equal(t, query != "format=json", strings.HasSuffix(body, "</html>\n"))
		}
	})
}

func TestUnwellMembersAreCountedAndNamed(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		cfg := c.ClientConfig()
		cfg.Endpoints = nil
		for _, endpoint := range c.Endpoints() {
			cfg.Endpoints = append(cfg.Endpoints, "http://user:secret@"+endpoint)
		}
		made, err := watchstream.NewClient(cfg)
		require.NoError(t, err)
		defer made.Close() //nolint:errcheck // the test is over
		stock, err := clientv3.New(cfg)
		require.NoError(t, err)
		defer stock.Close() //nolint:errcheck // the test is over
		stock.Watcher, err = watchstream.New(stock)
		require.NoError(t, err)
		watchers := []*watchstream.Watcher{watchstream.WatcherOf(made), watchstream.WatcherOf(stock)}
		for _, w := range watchers {
			w.Watch(t.Context(), "/k")
		}

		await := func(unwell int, health ...string) {
			t.Helper()
			want := map[string]string{}
			for i, m := range c.Members() {
				want[m.Endpoint()] = health[i]
			}
			for _, w := range watchers {
				eventually(t, func(t *assert.CollectT) {
					got := map[string]string{}
					for _, m := range inspectJSON(t, w, "").Members {
						got[m.Endpoint] = m.Health
					}
					assert.Equal(t, want, got)
					stats := w.Stats()
					assert.Equal(t, [2]int{3, unwell}, [2]int{stats.Members, stats.UnwellMembers})
				})
			}
		}
		await(0, "well", "well", "well")
		c.Member(0).Stop()
		await(1, "unreachable", "well", "well")
		require.NoError(t, c.Member(0).Restart(t.Context()))
		await(0, "well", "well", "well")
		c.Member(1).Stop()
		c.Member(2).Stop()
		await(3, "no leader", "unreachable", "unreachable")
		for _, w := range watchers {
			awaitState(t, w, "/k", watchstream.Stalled)
			require.Equal(t, "stalled", inspectJSON(t, w, "").Streams[0].State)
		}
	})
}

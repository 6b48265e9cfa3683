package target

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEndpointsMayBeWrittenLoosely(t *testing.T) {
	for list, want := range map[string][]string{
		"a:1":                      {"a:1"},
		" a:1 , b.c:2,":            {"a:1", "b.c:2"},
		"a:1 [::1]:2":              {"a:1", "[::1]:2"},
		"http://a:1/":              {"http://a:1"},
		"a:1,https://127.0.0.1:2,": {"https://a:1", "https://127.0.0.1:2"},
	} {
		got, err := ParseEndpoints(list)
		require.NoError(t, err, list)
		require.Equal(t, want, got)
	}
	for _, list := range []string{
		"", ",", "a", ":1", "a:0", "a:65536", "a:x", "ftp://a:1", "unix:///a", "a:1/path", "<b>:1", "u:p@a:1", "http://a:1,https://b:1",
	} {
		_, err := ParseEndpoints(list)
		require.Error(t, err, list)
	}
}

func serve(t *testing.T, handle http.HandlerFunc) string {
	t.Helper()
	s := httptest.NewServer(handle)
	t.Cleanup(s.Close)
	return s.URL
}

func count(t *testing.T, endpoints ...string) (int, error) {
	t.Helper()
	g, err := NewGauge(Config{Endpoints: endpoints, CommandTimeout: time.Minute})
	require.NoError(t, err)
	defer g.Close()
	return g.Watchers(t.Context())
}

func TestTheGaugeSumsAllMembers(t *testing.T) {
	member := func(value string) string {
		return serve(t, func(w http.ResponseWriter, _ *http.Request) {
			_, _ = fmt.Fprintf(w, "# TYPE %[1]s gauge\n%[1]s_other 9\n%[1]s %[2]s\n", watcherMetric, value)
		})
	}
	n, err := count(t, member("3"), member("1e+06"))
	require.NoError(t, err)
	require.Equal(t, 1_000_003, n)
}

func TestTheGaugeFollowsNoRedirect(t *testing.T) {
	var visited atomic.Bool
	elsewhere := serve(t, func(http.ResponseWriter, *http.Request) { visited.Store(true) })
	_, err := count(t, serve(t, http.RedirectHandler(elsewhere, http.StatusFound).ServeHTTP))
	require.ErrorContains(t, err, "has no "+watcherMetric)
	require.False(t, visited.Load())
}

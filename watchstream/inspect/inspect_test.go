package inspect

import (
	"context"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream"
)

// internal/tests/api has the tests that need etcd.

func serve(w *watchstream.Watcher, method, rawQuery string) *httptest.ResponseRecorder {
	r, recorder := httptest.NewRequest(method, "/", nil), httptest.NewRecorder()
	r.URL.RawQuery = rawQuery
	Handler(w).ServeHTTP(recorder, r)
	return recorder
}

func TestABadRequestIsToldWhy(t *testing.T) {
	w := watchstream.NewFromWatchClient(nil)
	for query, name := range map[string]string{
		"limit=0": "limit", "limit=-1": "limit", "limit=10001": "limit", "limit=ten": "limit", "limit=99999999999999999999": "limit",
		"format=xml": "format", "prefix=a&prefix=b": "prefix", "limit=1&prefix=%zz": "prefix", "prefix=a;b": "prefix",
		"limt=1": "limt", "%1b<b>=1": `\x1b<b>`,
	} {
		got := serve(w, http.MethodGet, query)
		require.Equal(t, http.StatusBadRequest, got.Code, query)
		require.Contains(t, got.Body.String(), name, query)
		require.Contains(t, got.Header().Get("Content-Type"), "text/plain")
	}
	require.Equal(t, http.StatusMethodNotAllowed, serve(w, http.MethodPost, "").Code)

	got := serve(nil, http.MethodGet, "")
	require.Equal(t, http.StatusInternalServerError, got.Code)
	require.Contains(t, got.Body.String(), "Watcher is nil")
}

func TestAWatcherWithoutWatchesHasEmptyLists(t *testing.T) {
	w := watchstream.NewFromWatchClient(nil)
	require.NoError(t, w.Close())
	page := serve(w, http.MethodGet, "prefix=&limit=&format=").Body.String()
	require.Contains(t, page, "No watch is open.")
	require.Contains(t, page, "</html>")
	require.Contains(t, serve(w, http.MethodGet, "format=json").Body.String(), `"members": [],`+"\n"+`  "streams": [],`+"\n"+`  "clients": [],`+"\n"+
		`  "watches": [],`+"\n"+`  "ended": []`)
}

func TestTheMostStuckWatchesAreListedInOrder(t *testing.T) {
	all := []watchstream.WatchInfo{
		{Key: "a-oldest", State: watchstream.Connected, OldestUnread: time.Hour},
		{Key: "a-paused", State: watchstream.Paused, OldestUnread: time.Minute},
		{Key: "a-stalled", State: watchstream.Stalled},
		{Key: "a-busy", State: watchstream.Connected, OldestUnread: time.Millisecond},
	}
	for i := range 100 {
		all = append(all, watchstream.WatchInfo{Key: "a" + strconv.Itoa(100+i), State: watchstream.Connected})
	}
	shuffled := append(slices.Clone(all), watchstream.WatchInfo{Key: "b", State: watchstream.Failed, OldestUnread: 2 * time.Hour})
	for limit := 1; limit < 110; limit++ {
		rand.New(rand.NewPCG(uint64(limit), 0)).Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
		var s snapshot
		require.NoError(t, s.listWatches(t.Context(), slices.Values(shuffled), query{prefix: "a", unescaped: "a", limit: limit}))
		require.Equal(t, totals{Watches: 105, Matching: 104, Stuck: 3}, s.Totals)
		require.Len(t, s.Watches, min(limit, len(all)))
		for i, w := range s.Watches {
			require.Equal(t, all[i].Key, w.Key)
		}
	}
}

func TestMemoryDoesNotGrowWithTheWatchesAndAnAbandonedRequestStops(t *testing.T) {
	list := func(ctx context.Context, n int) (seen int, err error) {
		err = new(snapshot).listWatches(ctx, func(yield func(watchstream.WatchInfo) bool) {
			for seen < n && yield(watchstream.WatchInfo{OldestUnread: time.Duration(seen)}) { // each displaces another
				seen++
			}
		}, query{limit: 10})
		return seen, err
	}
	allocations := func(n int) float64 { return testing.AllocsPerRun(3, func() { _, _ = list(t.Context(), n) }) }
	require.InDelta(t, allocations(100), allocations(20_000), 5)

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	seen, err := list(ctx, 100)
	require.ErrorIs(t, err, context.Canceled)
	require.Zero(t, seen)
}

func FuzzAnyKeyBecomesPrintableTextThatFindsItAgain(f *testing.F) {
	for _, key := range []string{"/plain", "/ключ", "\x00\xff", "\x1b[2J\n", "\u202eevil", `a\x00`, `"\"`, `\`, strings.Repeat("\xfe", 9000)} {
		f.Add(key)
	}
	f.Fuzz(func(t *testing.T, key string) {
		shown := text(key)
		require.True(t, utf8.ValidString(shown))
		require.False(t, strings.ContainsFunc(shown, func(r rune) bool { return !strconv.IsPrint(r) }))
		require.Less(t, len(shown), 5*maxText)
		require.Equal(t, key, unescape(escape(key)))
		for _, prefix := range []string{key, escape(key)} {
			var q query
			require.NoError(t, q.set("prefix", prefix))
			require.True(t, q.matches(key))
		}
	})
}

func TestFiguresAreWrittenForPeople(t *testing.T) {
	require.Equal(t,
		[]string{"999", "1,002,003", "1023 B", "1.5 KiB", "256.0 MiB", "0.4 ms", "31.2 s", "1h1m1s"},
		[]string{count(999), count(1_002_003), size(1023), size(1536), size(256 << 20), duration(0.0004), duration(31.24), duration(3661.5)})
}

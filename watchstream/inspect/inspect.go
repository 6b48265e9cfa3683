// Package inspect serves a page that shows a Watcher's members, streams and watches, the
// clients that it serves as a proxy, and the last hundred watches that ended with an error, in the
// manner of net/http/pprof.
//
// The page shows keys and addresses, so serve it only where you would serve pprof. It never
// shows values, tokens, or any gRPC metadata but a client's user agent.
package inspect

import (
	"encoding/json"
	"net/http"

	"github.com/watchstream/etcdwatch/watchstream"
)

// Handler returns a handler that describes w, with the most stuck watches first. It may be
// mounted at any path. It takes these query parameters, and answers any other, or a bad value,
// with a 400 that names it:
//
//   - prefix keeps only the watches whose key starts with it
//   - limit is the most rows of each list: from 1 to 10000, and 100 by default
//   - format is html, the default, or json
//
// A request looks at every watch without holding any up, and keeps only those that it lists.
// It sends nothing to etcd. If w is nil, every request gets a 500 that says so.
func Handler(w *watchstream.Watcher) http.Handler { return handler{w} }

type handler struct{ watcher *watchstream.Watcher }

func (h handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "inspect: only GET and HEAD are allowed", http.StatusMethodNotAllowed)
		return
	}
	if h.watcher == nil {
		http.Error(w, "inspect: the Watcher is nil: pass the result of watchstream.New, or of WatcherOf for a client from NewClient",
			http.StatusInternalServerError)
		return
	}
	q, err := parseQuery(r.URL.RawQuery)
	if err != nil {
		http.Error(w, "inspect: "+err.Error(), http.StatusBadRequest)
		return
	}
	snap, err := takeSnapshot(r.Context(), h.watcher, q)
	if err != nil {
		http.Error(w, "inspect: "+err.Error(), http.StatusServiceUnavailable)
		return
	}

	header := w.Header()
	header.Set("Cache-Control", "no-store")
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'")
	// An error from here on means that the client has gone, so there is nobody to tell.
	if q.json {
		header.Set("Content-Type", "application/json")
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		_ = encoder.Encode(snap)
		return
	}
	header.Set("Content-Type", "text/html; charset=utf-8")
	_ = writePage(w, snap, q)
}

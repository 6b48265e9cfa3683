package informer

import (
	"fmt"
	"net/http"
)

// ReadyHandler returns a readiness probe. It answers 200 while inf is synced and
// has no [Status.LastError], and otherwise 503 with the reason as plain text.
// It does not contact etcd.
func ReadyHandler(inf *Informer) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if inf == nil {
			http.Error(w, "informer: ReadyHandler was given a nil Informer", http.StatusInternalServerError)
			return
		}
		switch status := inf.Status(); {
		case status.LastError != nil:
			http.Error(w, status.LastError.Error(), http.StatusServiceUnavailable)
		case !status.Synced:
			http.Error(w, "the first list is not complete", http.StatusServiceUnavailable)
		default:
			_, _ = fmt.Fprintln(w, "ok")
		}
	})
}

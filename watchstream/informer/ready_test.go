package informer_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/informer"
)

func TestReadinessFollowsTheStatus(t *testing.T) {
	probe := func(inf *informer.Informer) string {
		w := httptest.NewRecorder()
		informer.ReadyHandler(inf).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
		return fmt.Sprint(w.Code, " ", w.Body)
	}
	synctest.Test(t, func(t *testing.T) {
		listed := make(chan struct{})
		server := &broken{fail: func(_ context.Context, n int64) error {
			if <-listed; n > 1 {
				return rpctypes.ErrNoLeader
			}
			return nil
		}}
		server.silent.Store(true)
		inf := server.start(t)
		require.Equal(t, "503 the first list is not complete\n", probe(inf))
		close(listed)
		synctest.Wait()
		require.Equal(t, "200 ok\n", probe(inf))
		time.Sleep(time.Minute)
		require.Equal(t, "503 etcdserver: no leader\n", probe(inf))
	})
	require.Contains(t, probe(nil), "nil Informer")
}

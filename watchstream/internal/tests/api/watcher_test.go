package api

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/namespace"
	"go.uber.org/goleak"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/inprocess"
)

// What watches do is tested in internal/tests/contract. These tests are about getting one.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// failure returns the error of a watch that could not start.
func failure(t *testing.T, ch clientv3.WatchChan) error {
	t.Helper()
	require.Len(t, ch, 1)
	resp := <-ch
	_, open := <-ch
	require.False(t, open)
	require.True(t, resp.Canceled)
	require.NotNil(t, resp.Header)
	return resp.Err()
}

func TestNewSaysWhatToDoWithAClientThatItCannotUse(t *testing.T) {
	c := embedtest.Start(t)
	namespaced, err := c.NewClient()
	require.NoError(t, err)
	namespaced.Watcher = namespace.NewWatcher(namespaced.Watcher, "/prefix")

	for advice, cli := range map[string]*clientv3.Client{
		"clientv3.New":        nil,
		"inprocess.NewClient": c.InProcessClient(),
		"NewFromWatchClient":  {},
		"call New first":      namespaced,
	} {
		w, err := watchstream.New(cli)
		require.ErrorContains(t, err, advice)
		require.Nil(t, w)
	}
	require.ErrorContains(t, failure(t, watchstream.NewFromWatchClient(nil).Watch(t.Context(), "/k")), "NewWatchClient")
}

func TestAnInvalidOptionIsNamed(t *testing.T) {
	c := embedtest.Start(t)
	for name, opt := range map[string]watchstream.Option{
		"option is nil":               nil,
		"WithLogger(nil)":             watchstream.WithLogger(nil),
		"WithStateHandler(nil)":       watchstream.WithStateHandler(nil),
		`WithSharedPrefix([])`:        watchstream.WithSharedPrefix(),
		`WithSharedPrefix(["/a" ""])`: watchstream.WithSharedPrefix("/a", ""),
		"WithBacklogBudget(-1)":       watchstream.WithBacklogBudget(-1),
		"WithStallTimeout(10ns)":      watchstream.WithStallTimeout(10),
		"WithCursorRefresh(-1s)":      watchstream.WithCursorRefresh(-time.Second),
	} {
		_, err := watchstream.New(c.Client(), opt)
		require.ErrorContains(t, err, name)
		for _, w := range []clientv3.Watcher{
			watchstream.NewFromWatchClient(pb.NewWatchClient(c.Client().ActiveConnection()), opt),
			inprocess.NewClient(c.Member(0).Server(), opt),
		} {
			require.ErrorContains(t, failure(t, w.Watch(t.Context(), "/k")), name)
			require.ErrorContains(t, w.RequestProgress(t.Context()), name)
		}
	}
}

func TestAnOptionThatIsNotForWatchesIsNamed(t *testing.T) {
	w, err := watchstream.New(embedtest.Start(t).Client())
	require.NoError(t, err)
	for name, opt := range map[string]clientv3.OpOption{
		"is nil":           nil,
		"WithLimit":        clientv3.WithLimit(1),
		"WithLease":        clientv3.WithLease(1),
		"WithSerializable": clientv3.WithSerializable(),
		"WithSort":         clientv3.WithSort(clientv3.SortByValue, clientv3.SortDescend),
		"WithMinModRev":    clientv3.WithMinModRev(1),
	} {
		require.ErrorContains(t, failure(t, w.Watch(t.Context(), "/k", opt)), name)
	}
}

func TestNewStartsNothingAndIdleWatchesHaveNoGoroutine(t *testing.T) {
	c := embedtest.Start(t)
	_, err := c.Client().Put(t.Context(), "/k", "to connect")
	require.NoError(t, err)

	before := goleak.IgnoreCurrent()
	w, err := watchstream.New(c.Client(), watchstream.WithStallTimeout(0))
	require.NoError(t, err)
	defer func() { require.NoError(t, w.Close()) }()
	goleak.VerifyNone(t, before)
	require.Zero(t, w.Stats())

	w.Watch(t.Context(), "/first")
	before = goleak.IgnoreCurrent()
	var watches []clientv3.WatchChan
	for range 100 {
		watches = append(watches, w.Watch(t.Context(), "/k"))
	}
	for range 3 { // which gives each a backlog, for a while
		_, err = c.Client().Put(t.Context(), "/k", "")
		require.NoError(t, err)
	}
	for _, ch := range watches {
		for n := 0; n < 3; {
			n += len((<-ch).Events)
		}
	}
	goleak.VerifyNone(t, before)
	stats := w.Stats()
	require.Equal(t, [3]int{101, 2, 1}, [3]int{stats.Watches, stats.Feeds, stats.Streams})
}

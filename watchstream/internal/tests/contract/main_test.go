package contract

import (
	"context"
	"os"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// patience is how long anything may take before a test calls it a hang.
const patience = 30 * time.Second

func TestMain(m *testing.M) {
	if os.Getenv("WATCHPROXY") != "" {
		throughWatchproxy()
	}
	goleak.VerifyTestMain(m)
}

// underLoad marks a test that -short leaves out. Its name lets -run select just those.
func underLoad(t *testing.T) {
	t.Helper()
	require.Regexp(t, "^TestLoad", t.Name())
	if testing.Short() {
		t.Skip("-short leaves out the tests of load")
	}
}

// inBubble runs a subtest in virtual time.
func inBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// eachCase runs a subtest in virtual time for each case. Each starts a cluster of its own.
func eachCase[Case ~string](t *testing.T, cases []Case, test func(*testing.T, Case)) {
	each(t, cases, func(t *testing.T, c Case) {
		synctest.Test(t, func(t *testing.T) { test(t, c) })
	})
}

// each runs a subtest for each case. It is for real time, and to go around eachCase, as bubbles do not nest.
func each[Case ~string](t *testing.T, cases []Case, test func(*testing.T, Case)) {
	for _, c := range cases {
		t.Run(string(c), func(t *testing.T) { test(t, c) })
	}
}

// connect returns a client of c that has our Watcher.
func connect(t *testing.T, c *embedtest.Cluster, via []embedtest.ClientOption, opts ...watchstream.Option) (*clientv3.Client, *watchstream.Watcher) {
	t.Helper()
	cli, err := c.NewClient(via...)
	require.NoError(t, err)
	return cli, install(t, cli, opts...)
}

func install(t *testing.T, cli *clientv3.Client, opts ...watchstream.Option) *watchstream.Watcher {
	t.Helper()
	w, err := watchstream.New(cli, opts...)
	require.NoError(t, err)
	cli.Watcher = w
	t.Cleanup(func() { _ = w.Close() })
	return w
}

func newLink(t *testing.T, endpoint string) *embedtest.Link {
	t.Helper()
	link, err := embedtest.NewLink(endpoint)
	require.NoError(t, err)
	t.Cleanup(func() { _ = link.Close() })
	return link
}

func via(endpoints ...string) []embedtest.ClientOption {
	return []embedtest.ClientOption{embedtest.Via(endpoints...)}
}

// withTenant gives a context metadata, and so a stream, of its own.
func withTenant(ctx context.Context, n int) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "tenant", strconv.Itoa(n))
}

// bounded returns a context for one request.
func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// put returns the revision of the write.
func put(t *testing.T, kv clientv3.KV, key, value string) int64 {
	t.Helper()
	resp, err := kv.Put(bounded(t), key, value)
	require.NoError(t, err)
	return resp.Header.Revision
}

// putSomehow writes /k once, on a cluster that may be electing a leader.
func putSomehow(t *testing.T, kv clientv3.KV) (rev int64) {
	t.Helper()
	key, value := "/k", time.Now().String()
	eventually(t, "a write", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		resp, err := kv.Txn(ctx).If(clientv3.Compare(clientv3.Value(key), "=", value)).
			Then(clientv3.OpGet(key)).Else(clientv3.OpPut(key, value), clientv3.OpGet(key)).Commit()
		if err == nil {
			rev = resp.Responses[len(resp.Responses)-1].GetResponseRange().Kvs[0].ModRevision
		}
		return err == nil
	})
	return rev
}

func compact(t *testing.T, c *embedtest.Cluster) int64 {
	t.Helper()
	rev, err := c.Compact(bounded(t))
	require.NoError(t, err)
	return rev
}

// eventually polls ever more rarely, because in virtual time the polls are all that a wait costs.
func eventually(t *testing.T, what string, cond func() bool) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; !cond(); pause = min(2*pause, 20*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("still waiting for %s after %v", what, patience)
		}
		time.Sleep(pause)
	}
}

// await receives from ch, which is to be ready or closed in time.
func await[T any](t *testing.T, ch <-chan T) (value T, open bool) {
	t.Helper()
	select {
	case value, open = <-ch:
	case <-time.After(patience):
		t.Fatalf("nothing came for %v", patience)
	}
	return value, open
}

// opening calls Watch in the background.
func opening(ctx context.Context, w clientv3.Watcher, key string, opts ...clientv3.OpOption) <-chan clientv3.WatchChan {
	opened := make(chan clientv3.WatchChan, 1)
	go func() { opened <- w.Watch(ctx, key, opts...) }()
	return opened
}

func next(t *testing.T, ch clientv3.WatchChan) clientv3.WatchResponse {
	t.Helper()
	resp, open := await(t, ch)
	require.True(t, open, "the channel was closed")
	return resp
}

// events reads n events, and accepts no other kind of response.
func events(t *testing.T, ch clientv3.WatchChan, n int) []*clientv3.Event {
	t.Helper()
	var all []*clientv3.Event
	for len(all) < n {
		resp := next(t, ch)
		require.NoError(t, resp.Err())
		require.NotEmpty(t, resp.Events, "a response without events: %+v", resp)
		all = append(all, resp.Events...)
	}
	require.Len(t, all, n)
	return all
}

// expect reads events, which must be those of the given revisions.
func expect(t *testing.T, ch clientv3.WatchChan, revisions ...int64) {
	t.Helper()
	var got []int64
	for _, ev := range events(t, ch, len(revisions)) {
		got = append(got, ev.Kv.ModRevision)
	}
	require.Equal(t, revisions, got)
}

func expectClosed(t *testing.T, ch clientv3.WatchChan) {
	t.Helper()
	resp, open := await(t, ch)
	require.False(t, open, "got %+v with the error %v", resp, resp.Err())
}

// ending reads the watch's last response, and returns its error.
func ending(t *testing.T, ch clientv3.WatchChan) error {
	t.Helper()
	resp := next(t, ch)
	require.True(t, resp.Canceled, "got %+v", resp)
	require.NotNil(t, resp.Header)
	require.Error(t, resp.Err())
	expectClosed(t, ch)
	return resp.Err()
}

// requireSame is for callers who compare errors with ==.
func requireSame(t *testing.T, want, got error) {
	t.Helper()
	require.True(t, want == got, "want the very error %q, got %T %q", want, got, got) //nolint:errorlint // wrapping is the fault looked for
}

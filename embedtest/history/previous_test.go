package history_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/embedtest/history"
)

// receive returns the next n events of w, which it does not record.
func receive(t *testing.T, w *history.Watch, n int) (evs []*clientv3.Event) {
	t.Helper()
	for len(evs) < n {
		resp, open := <-w.Chan()
		require.True(t, open)
		require.NoError(t, resp.Err())
		evs = append(evs, resp.Events...)
	}
	return evs
}

func TestEachPlantedPreviousValueIsCaught(t *testing.T) {
	// The events that etcd delivers, in order. The key "p/old" is older than the history.
	const create, update, remove, recreate, updateOld, keepValue, afterKept, all = 0, 1, 2, 3, 4, 5, 6, 7
	type evs = []*clientv3.Event
	for name, tc := range map[string]struct {
		plant func(evs)
		want  string
	}{
		"nothing wrong":               {func(evs) {}, ""},
		"missing on a put":            {func(e evs) { e[update].PrevKv = nil }, "lacks"},
		"missing on a delete":         {func(e evs) { e[remove].PrevKv = nil }, "lacks"},
		"missing on an old key":       {func(e evs) { e[updateOld].PrevKv = nil }, "lacks"},
		"missing on a false create":   {func(e evs) { e[update].PrevKv, e[update].Kv.CreateRevision = nil, e[update].Kv.ModRevision }, "lacks"},
		"on a new key":                {func(e evs) { e[create].PrevKv = e[create].Kv }, "did not exist"},
		"from before a delete":        {func(e evs) { e[recreate].PrevKv = e[update].Kv }, "did not exist"},
		"stale":                       {func(e evs) { e[remove].PrevKv = e[create].Kv }, "wrong revision"},
		"stale with the same value":   {func(e evs) { e[afterKept].PrevKv = e[updateOld].Kv }, "wrong revision"},
		"the event's own":             {func(e evs) { e[updateOld].PrevKv = e[updateOld].Kv }, "wrong revision"},
		"at another key's revision":   {func(e evs) { e[updateOld].PrevKv.ModRevision = e[update].Kv.ModRevision }, "wrong revision"},
		"of another key":              {func(e evs) { e[update].PrevKv.Key = []byte("p/b") }, "another key"},
		"with another value":          {func(e evs) { e[update].PrevKv.Value = []byte("another " + secret) }, "another previous value"},
		"with another value, deleted": {func(e evs) { e[remove].PrevKv.Value = nil }, "another previous value"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRun(t)
			cli := r.cluster.Client()
			_, err := cli.Put(t.Context(), "p/old", secret)
			require.NoError(t, err)
			r.History, err = history.New(t.Context(), patientStore{cli}, "p/")
			require.NoError(t, err)
			w := r.Watch(t.Context(), cli, "p/", clientv3.WithPrefix(), clientv3.WithPrevKV())
			for _, op := range []clientv3.Op{
				create: clientv3.OpPut("p/a", secret+"1"), update: clientv3.OpPut("p/a", secret+"2"),
				remove: clientv3.OpDelete("p/a"), recreate: clientv3.OpPut("p/a", secret+"3"),
				updateOld: clientv3.OpPut("p/old", secret+"4"), keepValue: clientv3.OpPut("p/old", "", clientv3.WithIgnoreValue()),
				afterKept: clientv3.OpDelete("p/old"),
			} {
				_, err := r.KV(cli).Do(t.Context(), op)
				require.NoError(t, err)
			}
			got := receive(t, w, all)
			tc.plant(got)
			w.Record(events(got...))
			if tc.want == "" {
				require.Empty(t, r.verdict())
				return
			}
			require.Equal(t, counts{history.WrongPrevKV: 1}, r.verdict())
			require.ErrorContains(t, r.Report().Err(), tc.want)
		})
	}
}

func TestAWatchThatDidNotAskGetsNoPreviousValue(t *testing.T) {
	r := newRun(t)
	cli := r.cluster.Client()
	proxy, err := r.cluster.NewProxy()
	require.NoError(t, err)
	proxied, err := r.cluster.NewClient(embedtest.Via(proxy.Endpoint()))
	require.NoError(t, err)
	var watches []*history.Watch
	for _, via := range []*clientv3.Client{cli, proxied} {
		watches = append(watches, r.Watch(t.Context(), via, "p/a", clientv3.WithPrevKV()), r.Watch(t.Context(), via, "p/a"))
	}
	r.put("p/a")
	r.put("p/a")
	for _, w := range watches {
		w.Record(events(receive(t, w, 2)...))
	}
	require.Empty(t, r.verdict(), "a neighbour that asks changes nothing")

	r.watch(clientv3.WithRev(3)).Record(events(withPrevious(put("p/a", 3), 2, secret)))
	require.Equal(t, counts{history.WrongPrevKV: 1}, r.verdict())
}

func withPrevious(ev *clientv3.Event, rev int64, value string) *clientv3.Event {
	ev.PrevKv = &mvccpb.KeyValue{Key: ev.Kv.Key, Value: []byte(value), ModRevision: rev}
	return ev
}

func TestAPreviousValueThatEtcdCompactedAwayIsMissing(t *testing.T) {
	r := newRun(t)
	r.put("p/a")
	r.put("p/a")
	rev, err := r.cluster.Compact(t.Context())
	require.NoError(t, err)
	w := r.Watch(t.Context(), r.cluster.Client(), "p/a", clientv3.WithRev(rev), clientv3.WithPrevKV())
	w.Record(events(receive(t, w, 1)...))
	require.Equal(t, counts{history.WrongPrevKV: 1}, r.verdict())
}

func TestAPreviousValueIsCheckedAfterItsWriteIsForgotten(t *testing.T) {
	r := newRun(t)
	r.put("p/a")
	r.put("p/b")
	r.Forget(4)
	right, wrong := r.watch(clientv3.WithPrevKV()), r.watch(clientv3.WithPrevKV())
	r.put("p/a")
	right.Record(events(withPrevious(put("p/a", 4), 2, secret)))
	wrong.Record(events(withPrevious(put("p/a", 4), 2, "another")))
	require.Equal(t, counts{history.WrongPrevKV: 1}, r.verdict())
	require.Equal(t, 2, r.Report().Violations[0].Watch)
}

func TestAWriteThatCouldNotBeReadMayBeThePreviousValue(t *testing.T) {
	for _, forget := range []bool{false, true} {
		t.Run(fmt.Sprintf("forget=%v", forget), func(t *testing.T) {
			r := newRun(t)
			r.put("p/a")
			r.timeOut(true, clientv3.OpPut("p/a", "unknown"))
			r.put("p/b")
			rev, err := r.cluster.Compact(t.Context())
			require.NoError(t, err)
			require.NoError(t, r.Sync(t.Context()))
			if forget {
				r.Forget(rev)
			}
			w := r.Watch(t.Context(), r.cluster.Client(), "p/a", clientv3.WithPrevKV())
			r.put("p/a")
			w.Record(events(receive(t, w, 1)...))
			require.Empty(t, r.verdict())
		})
	}
}

func TestOnlyACompactedEventMayLackItsPreviousValue(t *testing.T) {
	t.Parallel()
	r := newRun(t)
	kv := r.KV(r.cluster.Client())
	var revisions []int64
	for range 3 {
		resp, err := kv.Put(t.Context(), "p/a", "")
		require.NoError(t, err)
		revisions = append(revisions, resp.Header.Revision)
	}
	_, err := kv.Compact(t.Context(), revisions[1], clientv3.WithCompactPhysical())
	require.NoError(t, err)
	w := r.Watch(t.Context(), r.cluster.Client(), "p/a", clientv3.WithPrevKV(), clientv3.WithRev(revisions[1]))
	evs := receive(t, w, 2)
	require.Nil(t, evs[0].PrevKv, "etcd has compacted it")

	w.Record(clientv3.WatchResponse{Events: evs[:1]})
	require.NoError(t, r.Report().Err())
	evs[1].PrevKv = nil
	w.Record(clientv3.WatchResponse{Events: evs[1:]})
	require.ErrorContains(t, r.Report().Err(), "lacks")
}

package history_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/embedtest/history"
)

const (
	patience = 30 * time.Second
	secret   = "s3cret"
)

type counts = map[history.Kind]int

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// mute is a Watcher whose responses the test makes up.
type mute struct{ clientv3.Watcher }

func (mute) Watch(context.Context, string, ...clientv3.OpOption) clientv3.WatchChan { return nil }

// A run is a history on a fresh etcd, whose first write has revision 2.
type run struct {
	*history.History
	t       *testing.T
	cluster *embedtest.Cluster
	kv      clientv3.KV
}

func newRun(t *testing.T, opts ...history.Option) run {
	c := embedtest.Start(t)
	h, err := history.New(t.Context(), patientStore{c.Client()}, "p/", opts...)
	require.NoError(t, err)
	return run{h, t, c, h.KV(c.Client())}
}

func (r run) put(keys ...string) {
	var ops []clientv3.Op
	for _, key := range keys {
		ops = append(ops, clientv3.OpPut(key, secret))
	}
	_, err := r.kv.Txn(r.t.Context()).Then(ops...).Commit()
	require.NoError(r.t, err)
}

func (r run) watch(opts ...clientv3.OpOption) *history.Watch {
	return r.Watch(r.t.Context(), mute{}, "p/", append(opts, clientv3.WithPrefix())...)
}

// patientStore reads in spite of a context that has ended.
type patientStore struct{ clientv3.KV }

func (s patientStore) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	return s.KV.Get(context.WithoutCancel(ctx), key, opts...)
}

// verdict ends the run without waiting for anything more.
func (r run) verdict() counts {
	ctx, cancel := context.WithCancel(r.t.Context())
	cancel()
	err := r.Wait(ctx)
	report := r.Report()
	require.Equal(r.t, report.Err(), err)
	require.NotContains(r.t, fmt.Sprint(err), secret)
	return report.Counts
}

func put(key string, rev int64) *clientv3.Event {
	return &clientv3.Event{Kv: &mvccpb.KeyValue{Key: []byte(key), Value: []byte(secret), ModRevision: rev}}
}

func del(key string, rev int64) *clientv3.Event {
	return &clientv3.Event{Type: clientv3.EventTypeDelete, Kv: &mvccpb.KeyValue{Key: []byte(key), ModRevision: rev}}
}

// response builds a response whose header has the revision. It goes through
// JSON because the header is a value in client 3.6 and a pointer in 3.7.
func response(rev int64, evs ...*clientv3.Event) clientv3.WatchResponse {
	resp := clientv3.WatchResponse{Events: evs}
	if err := json.Unmarshal(fmt.Appendf(nil, `{"Header":{"revision":%d}}`, rev), &resp); err != nil {
		panic(err)
	}
	return resp
}

func events(evs ...*clientv3.Event) clientv3.WatchResponse {
	return response(evs[len(evs)-1].Kv.ModRevision, evs...)
}

func progress(rev int64) clientv3.WatchResponse { return response(rev) }

func TestEachPlantedViolationIsCaught(t *testing.T) {
	type script = []clientv3.WatchResponse
	a, b, c, d := put("p/a", 2), put("p/b", 3), put("p/c", 3), del("p/a", 4)
	otherValue := put("p/a", 2)
	otherValue.Kv.Value = []byte("another " + secret)
	from3 := []clientv3.OpOption{clientv3.WithRev(3)}

	for name, tc := range map[string]struct {
		history []history.Option
		watch   []clientv3.OpOption
		script  script
		want    counts
	}{
		"nothing wrong":           {script: script{events(a), progress(2), events(b, c, d), progress(4)}},
		"skipped first":           {script: script{events(b, c, d)}, want: counts{history.Lost: 1}},
		"skipped transaction":     {script: script{events(a, d)}, want: counts{history.Lost: 2}},
		"silent at the end":       {script: script{events(a, b, c)}, want: counts{history.Lost: 1}},
		"silent from the start":   {want: counts{history.Lost: 4}},
		"ended by an error":       {script: script{events(a), {CompactRevision: 4}}},
		"replayed":                {script: script{events(a, b, c), events(a, b, c, d)}, want: counts{history.Repeated: 3}},
		"doubled in a response":   {script: script{events(a, b, c, c, d)}, want: counts{history.Repeated: 1}},
		"swapped":                 {script: script{events(b, c), events(a, d)}, want: counts{history.Reordered: 1}},
		"split transaction":       {script: script{events(a, b), events(c, d)}, want: counts{history.Split: 1}},
		"half a transaction":      {script: script{events(a, c, d)}, want: counts{history.Split: 1, history.Lost: 1}},
		"resumed":                 {watch: from3, script: script{events(c, b, d)}},
		"resumed too early":       {watch: from3, script: script{events(a, b, c, d)}, want: counts{history.Early: 1}},
		"resumed too late":        {watch: from3, script: script{events(d)}, want: counts{history.Lost: 2}},
		"progress before events":  {script: script{events(a), progress(4), events(b, c, d)}, want: counts{history.FalseProgress: 1}},
		"progress going back":     {script: script{events(a, b, c, d), progress(3)}, want: counts{history.FalseProgress: 1}},
		"progress past the store": {script: script{events(a, b, c, d), progress(9)}, want: counts{history.FalseProgress: 1}},
		"outside the range":       {script: script{events(a, put("q", 2), b, c, d)}, want: counts{history.Unwanted: 1}},
		"never written":           {script: script{events(a, put("p/x", 2), b, c, d)}, want: counts{history.Phantom: 1}},
		"from the future":         {script: script{events(put("p/a", 9)), events(a, b, c, d)}, want: counts{history.Phantom: 1}},
		"without a key":           {script: script{response(4, nil, a, b, c, d)}, want: counts{history.Phantom: 1}},
		"another value":           {script: script{events(otherValue, b, c, d)}, want: counts{history.Altered: 1}},
		"another type":            {script: script{events(a, b, c, put("p/a", 4))}, want: counts{history.Altered: 1}},
		"filtered":                {watch: []clientv3.OpOption{clientv3.WithFilterPut()}, script: script{events(d)}},
		"filter ignored": {
			watch:  []clientv3.OpOption{clientv3.WithFilterDelete()},
			script: script{events(a, b, c, d)}, want: counts{history.Unwanted: 1},
		},
		"header ahead": {script: script{response(4, a), events(b, c, d)}},
		"header ahead, strictly": {
			history: []history.Option{history.WithStrictHeaders()},
			script:  script{response(4, a), events(b, c, d)}, want: counts{history.FalseProgress: 1},
		},
	} {
		// A response may come before or after its writer hears back.
		for _, overtakes := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/overtakes=%v", name, overtakes), func(t *testing.T) {
				t.Parallel()
				r := newRun(t, tc.history...)
				w := r.watch(tc.watch...)
				play := func() {
					for _, resp := range tc.script {
						w.Record(resp)
					}
				}
				if overtakes {
					play()
				}
				r.put("p/a")
				r.put("p/b", "p/c")
				_, err := r.kv.Delete(t.Context(), "p/a")
				require.NoError(t, err)
				if !overtakes {
					play()
				}
				require.Equal(t, fmt.Sprint(tc.want), fmt.Sprint(r.verdict()))
			})
		}
	}
}

func TestAnOldWriteIsEarlyOnlyWithStrictOpening(t *testing.T) {
	for want, opts := range [][]history.Option{nil, {history.WithStrictOpening()}} {
		r := newRun(t, opts...)
		r.put("p/a")
		r.watch()
		r.watch().Record(events(put("p/a", 2)))
		require.Equal(t, want, r.verdict()[history.Early])
		require.Len(t, r.Report().Violations, want)
	}
}

func TestAWatchThatShowsAnOldWriteOwesAllAfterIt(t *testing.T) {
	r := newRun(t)
	r.put("p/a")
	r.put("p/b")
	r.watch().Record(events(put("p/a", 2)))
	require.Equal(t, counts{history.Lost: 1}, r.verdict())
}

// slowToOpen lets something happen while Watch is being called.
type slowToOpen struct {
	clientv3.Watcher
	meanwhile func()
}

func (w slowToOpen) Watch(context.Context, string, ...clientv3.OpOption) clientv3.WatchChan {
	w.meanwhile()
	return nil
}

func TestAWriteDuringOpeningMayOrMayNotBeSeen(t *testing.T) {
	r := newRun(t, history.WithStrictOpening())
	r.Watch(t.Context(), slowToOpen{meanwhile: func() { r.put("p/a") }}, "p/a")
	r.Watch(t.Context(), slowToOpen{meanwhile: func() { r.put("p/b") }}, "p/b").Record(events(put("p/b", 3)))
	require.Empty(t, r.verdict())
}

func TestACancelledWatchOwesNothingButIsStillChecked(t *testing.T) {
	r := newRun(t)
	ctx, cancel := context.WithCancel(t.Context())
	w := r.Watch(ctx, mute{}, "p/a")
	r.put("p/a")
	r.put("p/a")
	cancel()
	require.Empty(t, r.verdict())
	w.Record(events(put("p/a", 3)))
	require.Equal(t, counts{history.Lost: 1}, r.verdict())
}

// timingOut reports failure for every write, after making it or not.
type timingOut struct {
	clientv3.KV
	applies bool
}

func (kv timingOut) Do(ctx context.Context, op clientv3.Op) (resp clientv3.OpResponse, err error) {
	if kv.applies {
		_, err = kv.KV.Do(ctx, op)
	}
	return resp, errors.Join(err, context.DeadlineExceeded)
}

func (r run) timeOut(applies bool, op clientv3.Op) {
	_, err := r.KV(timingOut{r.cluster.Client(), applies}).Do(r.t.Context(), op)
	require.ErrorIs(r.t, err, context.DeadlineExceeded)
}

func TestTheStoreDecidesWritesOfUnknownOutcome(t *testing.T) {
	r := newRun(t)
	good, lossy, inventive := r.watch(), r.watch(), r.watch()
	r.put("p/a")
	r.timeOut(false, clientv3.OpPut("p/never", secret))
	r.timeOut(true, clientv3.OpTxn(nil, []clientv3.Op{clientv3.OpDelete("p/a"), clientv3.OpPut("p/b", secret)}, nil))
	r.put("p/c")

	good.Record(events(put("p/a", 2), del("p/a", 3), put("p/b", 3), put("p/c", 4)))
	lossy.Record(events(put("p/a", 2), put("p/c", 4)))
	inventive.Record(events(put("p/a", 2), del("p/a", 3), put("p/b", 3), put("p/never", 3), put("p/c", 4)))
	require.Empty(t, r.Report().Counts, "nothing is decided before the store is read")

	require.NoError(t, r.Sync(t.Context()))
	require.Equal(t, counts{history.Lost: 2, history.Phantom: 1}, r.Report().Counts)
	require.Zero(t, r.Report().Unverified)
}

func TestACompactedUnknownWriteIsUnverified(t *testing.T) {
	r := newRun(t)
	w := r.watch()
	r.timeOut(true, clientv3.OpPut("p/a", secret))
	r.put("p/b")
	_, err := r.cluster.Compact(t.Context())
	require.NoError(t, err)
	w.Record(events(put("p/a", 2), put("p/b", 3)))
	require.Empty(t, r.verdict())
	require.Equal(t, 1, r.Report().Unverified)
}

func TestALossIsCountedOnceAcrossWaits(t *testing.T) {
	r := newRun(t)
	w := r.watch()
	r.put("p/a")
	r.put("p/b")
	require.Equal(t, counts{history.Lost: 2}, r.verdict())
	w.Record(events(put("p/a", 2)))
	require.Equal(t, counts{history.Lost: 1}, r.verdict())
}

func TestForgetKeepsWhatAnOpenWatchIsOwed(t *testing.T) {
	r := newRun(t)
	r.put("p/a")
	r.watch()
	r.put("p/b")
	r.put("p/c")
	r.Forget(100)
	r.watch(clientv3.WithRev(2)).Record(events(put("p/a", 2), put("p/b", 3), put("p/c", 4)))
	require.Equal(t, counts{history.Lost: 2}, r.verdict())
	require.Equal(t, 1, r.Report().Unverified, "only revision 2 is forgotten")
}

func TestViolationsAreTypedQuotedAndBounded(t *testing.T) {
	r := newRun(t)
	for range 25 {
		r.Watch(t.Context(), mute{}, "p/\x1b[2J\n")
	}
	r.put("p/\x1b[2J\n")
	require.Equal(t, counts{history.Lost: 25}, r.verdict())
	report := r.Report()
	require.Len(t, report.Violations, 10)
	require.ErrorContains(t, report.Err(), "25 lost")

	var v history.Violation
	require.ErrorAs(t, report.Err(), &v)
	require.EqualError(t, v, fmt.Sprintf(
		`lost: watch %d of "p/\x1b[2J\n": the put of "p/\x1b[2J\n" at revision 2 had not come when the wait ended`, v.Watch))
}

func TestNewRefusesBadArguments(t *testing.T) {
	var cli *clientv3.Client
	for _, store := range []clientv3.KV{nil, cli} {
		_, err := history.New(t.Context(), store, "p/")
		require.ErrorContains(t, err, "the store is nil")
	}
	_, err := history.New(t.Context(), timingOut{}, "p/", nil)
	require.ErrorContains(t, err, "nil Option")
}

package informer

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// tags are a value such as "red,big".
type tags []string

// A tagged informer indexes tags. A value with "secret" in it fails, in a way
// that quotes it.
type tagged struct {
	*informer.Typed[tags]
	decodes atomic.Int64
	logs    *observer.ObservedLogs
}

func (f *fixture) startTagged(cli *clientv3.Client, opts ...informer.Option) *tagged {
	core, logs := observer.New(zap.DebugLevel)
	inf := &tagged{logs: logs}
	decode := func(kv informer.KeyValue) (tags, error) {
		inf.decodes.Add(1)
		switch kv.Value {
		case "secret":
			return tags{"half"}, errors.New("cannot parse " + kv.Value)
		case "secret panic":
			panic(kv.Value)
		}
		return strings.Split(kv.Value, ","), nil
	}
	indexes := informer.Indexes[tags]{
		"tag": func(t tags) []string { return t },
		"first": func(t tags) []string {
			if t[0] == "secret index" {
				panic(t[0])
			}
			return t[:1]
		},
	}
	var err error
	inf.Typed, err = informer.NewTyped(f.Context(), cli, prefix, decode, indexes,
		append(opts, informer.WithLogger(zap.New(core)))...)
	require.NoError(f, err)
	clear(indexes) // The informer has its own copy.
	f.Cleanup(inf.Stop)
	require.NoError(f, inf.WaitSynced(f.ctx))
	return inf
}

// follow returns a function that requires the next update to have the given
// changes, in the form "updated name [object] [previous object]".
func (f *fixture) follow(inf *tagged, opts ...informer.SubscribeOption) func(...string) informer.TypedUpdate[tags] {
	pull, stop := iter.Pull2(inf.Updates(f.ctx, opts...))
	f.Cleanup(stop)
	return func(want ...string) informer.TypedUpdate[tags] {
		f.Helper()
		u, err, _ := pull()
		require.NoError(f, err)
		var got []string
		for _, c := range u.Changes {
			got = append(got, fmt.Sprint(c.Type, " ", c.Key()[len(prefix):], " ", c.Object, c.PrevObject))
		}
		require.Equal(f, want, got)
		return u
	}
}

func namesOf(items iter.Seq[informer.Item[tags]]) (names []string) {
	for item := range items {
		names = append(names, item.KV.Key[len(prefix):])
	}
	return names
}

func (f *fixture) lookUp(s *informer.TypedSnapshot[tags], tag string) []string {
	items, err := s.ByIndex("tag", tag)
	require.NoError(f, err)
	return namesOf(slices.Values(items))
}

func TestEachValueIsDecodedOnceWhateverTheSubscribersAndLists(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		f.write(put("a", "red"), put("b", "red"), put("bad", "secret"), put("c", "red"), put("d", "red"))
		tap := newTap(f.client(ours))
		tap.lose.Store(true)
		inf := f.startTagged(tap.client())
		subscribers := []func(...string) informer.TypedUpdate[tags]{f.follow(inf), f.follow(inf)}
		for _, expect := range subscribers {
			expect("added a [red] []", "added b [red] []", "invalid bad [] []", "added c [red] []", "added d [red] []")
		}

		f.write(put("a", "blue"), del("b"), del("c"))
		f.write(put("c", "green"))
		tap.inject <- compacted
		for _, expect := range subscribers {
			u := expect("updated a [blue] [red]", "deleted b [red] []", "deleted c [red] []", "added c [green] []")
			require.True(t, u.Diff)
			require.Equal(t, []string{"d"}, f.lookUp(u.Snapshot, "red"))
		}
		resyncing := f.follow(inf, informer.WithResync(time.Millisecond))
		resyncing("added a [blue] []", "invalid bad [] []", "added c [green] []", "added d [red] []")
		resyncing("resynced a [blue] []", "invalid bad [] []", "resynced c [green] []", "resynced d [red] []")
		require.EqualValues(t, 5+2, inf.decodes.Load())
		require.Equal(t, 1, inf.logs.FilterMessage("a value does not decode").Len())
	})
}

func TestAValueThatDoesNotDecodeIsReportedByKeyAndNeverPassesForDeleted(t *testing.T) {
	t.Parallel()
	for _, bad := range []string{"secret", "secret panic", "secret index"} {
		t.Run(bad, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				f := namespacedFixture(t)
				f.write(put("a", "red"))
				inf := f.startTagged(f.client(ours))
				expect := f.follow(inf)
				expect("added a [red] []")

				written := f.write(put("a", bad), put("b", "red"))
				u := expect("invalid a [] [red]", "added b [red] []")
				require.Equal(t, 1, u.Snapshot.Len())
				require.Equal(t, []string{"b"}, namesOf(u.Snapshot.All()))
				require.Equal(t, []string{"b"}, f.lookUp(u.Snapshot, "red"))
				require.Empty(t, f.lookUp(u.Snapshot, bad))

				_, found, err := inf.Get(f.ctx, "p/a")
				require.False(t, found)
				var failure *informer.DecodeError
				require.ErrorAs(t, err, &failure)
				require.Equal(t, "p/a", failure.Key)
				require.Equal(t, written, failure.ModRevision)
				require.ErrorContains(t, failure.Unwrap(), bad)
				require.Equal(t, err, u.Changes[0].Err)
				require.Equal(t, map[string]error{"p/a": err}, maps.Collect(u.Snapshot.Invalid()))
				require.NotContains(t, fmt.Sprintf("%v %+v", err, err), "secret")
				lines := inf.logs.FilterField(zap.String("key", "p/a")).All()
				require.Len(t, lines, 1)
				require.NotContains(t, fmt.Sprint(lines[0].Message, lines[0].ContextMap()), "secret")

				f.write(put("a", "blue"))
				require.Empty(t, maps.Collect(expect("added a [blue] []").Snapshot.Invalid()))
				f.write(put("a", bad))
				expect("invalid a [] [blue]")
				f.write(del("a"))
				require.ErrorAs(t, expect("deleted a [] []").Changes[0].Err, &failure)
				_, found, err = inf.Get(f.ctx, "p/a")
				require.NoError(t, err)
				require.False(t, found)
			})
		})
	}
}

func TestAFloodOfInvalidValuesIsCountedAndNotAllLogged(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		var ops []clientv3.Op
		for i := range 120 {
			ops = append(ops, put(fmt.Sprint(i), "secret"))
		}
		f.write(ops...)
		logs := f.startTagged(f.client(ours)).logs
		require.Equal(t, 100, logs.FilterFieldKey("key").Len())
		require.Equal(t, 1, logs.FilterField(zap.Int("count", 20)).Len())
	})
}

func TestIndexesAgreeWithEverySnapshotForGood(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		inf := f.startTagged(f.client(ours))
		values := []string{"", "r", "re", "r,re", "re,r,re", "secret"}
		random := rand.New(rand.NewPCG(1, 2))
		var snapshots []*informer.TypedSnapshot[tags]
		for range 60 {
			written := f.write(put(fmt.Sprint(random.IntN(8)), values[random.IntN(len(values))]))
			if random.IntN(3) == 0 {
				written = f.write(del(fmt.Sprint(random.IntN(8))), elsewhere)
			}
			s, err := inf.WaitRevision(f.ctx, written)
			require.NoError(t, err)
			snapshots = append(snapshots, s)
		}

		for _, s := range snapshots {
			resp, err := f.kv.Get(f.ctx, prefix, clientv3.WithPrefix(), clientv3.WithRev(s.Revision()))
			require.NoError(t, err)
			for _, tag := range []string{"", "r", "re", "secret"} {
				var with, first []informer.Item[tags]
				for _, kv := range keysOf(resp) {
					item := informer.Item[tags]{KV: kv, Object: strings.Split(kv.Value, ",")}
					if kv.Value != "secret" && slices.Contains(item.Object, tag) {
						with = append(with, item)
					}
					if kv.Value != "secret" && item.Object[0] == tag {
						first = append(first, item)
					}
				}
				for index, want := range map[string][]informer.Item[tags]{"tag": with, "first": first} {
					got, err := s.ByIndex(index, tag)
					require.NoError(t, err)
					require.Equal(t, want, got, "%s=%q at revision %d", index, tag, s.Revision())
				}
			}
		}
	})
}

func TestASlowTypedSubscriberGetsTheObjectsThatItLastSaw(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		f.write(put("a", "1"), put("b/1", "1"), put("b/2", "1"), put("c", "1"))
		inf := f.startTagged(f.client(ours), informer.WithBacklog(1))
		expect := f.follow(inf)
		s := expect("added a [1] []", "added b/1 [1] []", "added b/2 [1] []", "added c [1] []").Snapshot
		f.write(put("a", "secret"), put("c", "2"))
		f.write(put("a", "3"), del("c"))
		f.reach(inf.Informer, f.write(put("a", "4")))
		expect("updated a [4] [1]", "deleted c [1] []")

		require.Equal(t, []string{"b/1", "b/2"}, namesOf(s.Prefix("p/b/")))
		require.Equal(t, []string{"b/2", "c"}, namesOf(s.Range("p/b/2", "")))
	})
}

func TestBadTypedInputIsNamed(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		cli := f.client(stock)
		_, err := informer.NewTyped[tags](f.ctx, cli, prefix, nil, nil)
		require.ErrorContains(t, err, "decode function is nil")
		_, err = informer.NewTyped(f.ctx, cli, prefix, informer.JSON[tags], informer.Indexes[tags]{"tag": nil})
		require.ErrorContains(t, err, `index "tag"`)
		_, err = informer.NewTyped(f.ctx, cli, prefix, informer.JSON[tags], informer.Indexes[tags]{"": func(tags) []string { return nil }})
		require.ErrorContains(t, err, `index ""`)
		_, err = informer.NewTyped(f.ctx, nil, prefix, informer.JSON[tags], nil)
		require.ErrorContains(t, err, "client is nil")

		inf := f.startTagged(cli)
		_, _, err = inf.Get(f.ctx, "q")
		require.ErrorIs(t, err, informer.ErrOutsidePrefix)
		s, err := inf.Snapshot(f.ctx)
		require.NoError(t, err)
		_, err = s.ByIndex("tga", "red")
		require.ErrorContains(t, err, `no index "tga": the indexes are ["first" "tag"]`)

		inf.Stop()
		_, err = inf.Snapshot(f.ctx)
		require.ErrorIs(t, err, informer.ErrStopped)
		var errs []error
		for _, err := range inf.Changes(f.ctx) {
			errs = append(errs, err)
		}
		require.Equal(t, []error{informer.ErrStopped}, errs)
	})
}

// etcd refuses a transaction that changes a key twice, unless nested ones put it and then delete it.
func TestAValueThatIsPutAndDeletedInOneRevisionReachesSubscribers(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		f.write(put("a", "1"))
		inf := f.startTagged(f.client(ours))
		expect := f.follow(inf)
		expect("added a [1] []")
		nested := func(ops ...clientv3.Op) clientv3.Op { return clientv3.OpTxn(nil, ops, nil) }
		f.write(nested(put("a", "2"), put("b", "3")), nested(del("a"), del("b")))
		u := expect("updated a [2] [1]", "added b [3] []", "deleted a [2] []", "deleted b [3] []")
		require.Empty(t, f.lookUp(u.Snapshot, "2"))
		require.EqualValues(t, 3, inf.decodes.Load())
	})
}

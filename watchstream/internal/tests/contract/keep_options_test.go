package contract

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const (
	noTxn      = "kine has no general transactions"
	noProgress = "grpc-proxy never answers a progress request"
)

func TestKeepOpeningSeesLaterWritesAndNoEarlier(t *testing.T) {
	keep(t, nil, func(x *target) {
		for i := range 10 {
			key := fmt.Sprint("/k", i)
			x.put(key, "before")
			ch := x.watch(key)
			expect(x.T, ch, x.put(key, "after"))
		}
	})
}

func TestKeepRanges(t *testing.T) {
	keep(t, nil, func(x *target) {
		single := x.watch("/b/")
		prefix := x.watch("/b/", clientv3.WithPrefix())
		between := x.watch("/a/", clientv3.WithRange("/b/1"))
		a, b, b1, c := x.put("/a/", ""), x.put("/b/", ""), x.put("/b/1", ""), x.put("/c/", "")
		last := x.put("/b/", "")
		require.Less(x, c, last)
		expect(x.T, single, b, last)
		expect(x.T, prefix, b, b1, last)
		expect(x.T, between, a, b, last)
	})
}

func TestKeepOpenEndedRanges(t *testing.T) {
	keep(t, except{"kine": "kine has no range without an end"}, func(x *target) {
		from := x.watch("/b", clientv3.WithFromKey())
		all := x.watch("", clientv3.WithPrefix())
		a, b, c := x.put("/a", ""), x.put("/b", ""), x.put("c", "")
		expect(x.T, from, b, c)
		expect(x.T, all, a, b, c)
	})
}

func TestKeepStartRevisionIsInclusive(t *testing.T) {
	keep(t, nil, func(x *target) {
		x.put("/k", "1")
		second, third := x.put("/k", "2"), x.put("/k", "3")
		past := x.watch("/k", clientv3.WithRev(second))
		expect(x.T, past, second, third)
		upcoming := x.watch("/k", clientv3.WithRev(third+1))
		fourth, fifth := x.put("/k", "4"), x.put("/k", "5")
		expect(x.T, past, fourth, fifth)
		expect(x.T, upcoming, fourth, fifth)
	})
}

func TestKeepAFutureStartRevision(t *testing.T) {
	keep(t, except{"kine": "kine cancels such a watch"}, func(x *target) {
		ch := x.watch("/k", clientv3.WithRev(x.put("/k", "")+2))
		x.put("/k", "too early")
		expect(x.T, ch, x.put("/k", ""))
	})
}

func TestKeepPreviousValue(t *testing.T) {
	keep(t, nil, func(x *target) {
		x.put("/k", "old")
		with, without := x.watch("/k", clientv3.WithPrevKV()), x.watch("/k")
		x.put("/k", "new")
		ev := events(x.T, with, 1)[0]
		require.Equal(x, "old new", string(ev.PrevKv.Value)+" "+string(ev.Kv.Value))
		if ev := events(x.T, without, 1)[0]; x.server != "kine" { // which always sends it
			require.Nil(x, ev.PrevKv)
		}
	})
}

func TestKeepEveryFieldOfAnEvent(t *testing.T) {
	keep(t, except{"kine": "kine keeps no versions"}, func(x *target) {
		lease, err := x.store.Grant(bounded(x.T), 600)
		require.NoError(x, err)
		x.put("/k", "old")
		ch := x.watch("/k")
		_, err = x.store.Put(bounded(x.T), "/k", "new", clientv3.WithLease(lease.ID))
		require.NoError(x, err)
		stored, err := x.store.Get(bounded(x.T), "/k")
		require.NoError(x, err)

		resp := next(x.T, ch)
		require.True(x, resp.Events[0].IsModify())
		require.Equal(x, stored.Kvs[0].String(), resp.Events[0].Kv.String())
		require.Equal(x, stored.Header.String(), resp.Header.String())
	})
}

func TestKeepFilters(t *testing.T) {
	keep(t, except{"kine": "kine ignores filters"}, func(x *target) {
		puts, deletes := x.watch("/k", clientv3.WithFilterDelete()), x.watch("/k", clientv3.WithFilterPut())
		put1, delete1, put2, delete2 := x.put("/k", ""), x.delete("/k"), x.put("/k", ""), x.delete("/k")
		expect(x.T, puts, put1, put2)
		expect(x.T, deletes, delete1, delete2)
	})
}

func TestKeepDeletes(t *testing.T) {
	keep(t, nil, func(x *target) {
		x.put("/k", "")
		ch := x.watch("/k")
		rev := x.delete("/k")
		ev := events(x.T, ch, 1)[0]
		require.Equal(x, clientv3.EventTypeDelete, ev.Type)
		require.Equal(x, rev, ev.Kv.ModRevision)
	})
}

func TestKeepFragmentsComeAsOneResponse(t *testing.T) {
	keep(t, except{"kine": noTxn}, func(x *target) {
		const n = 3 // which together are more than one fragment
		for i := range n {
			x.put(fmt.Sprint("/big/", i), strings.Repeat("v", 750*kib))
		}
		ch := x.watch("/big/", clientv3.WithPrefix(), clientv3.WithPrevKV(), clientv3.WithFragment())
		_, err := x.store.Delete(bounded(x.T), "/big/", clientv3.WithPrefix())
		require.NoError(x, err)
		require.Len(x, next(x.T, ch).Events, n)
	})
}

func TestKeepCreatedComesFirstOnceAndOnlyIfAsked(t *testing.T) {
	keep(t, nil, func(x *target) {
		first := x.put("/k", "")
		asked := x.watch("/k", clientv3.WithRev(first), clientv3.WithCreatedNotify())
		unasked := x.watch("/k", clientv3.WithRev(first))
		require.True(x, next(x.T, asked).Created)
		expect(x.T, asked, first)
		expect(x.T, unasked, first)
		if x.link != nil {
			x.link.Drop()
		}
		second := x.put("/k", "")
		expect(x.T, asked, second)
		expect(x.T, unasked, second)
	})
}

func TestKeepOneRevisionIsNeverSplit(t *testing.T) {
	keep(t, except{"kine": noTxn}, func(x *target) {
		const perTxn, txns = 7, 15
		start := x.put("/other", "")
		live := x.watch("/t/", clientv3.WithPrefix())
		var ops []clientv3.Op
		for i := range perTxn {
			ops = append(ops, clientv3.OpPut(fmt.Sprint("/t/", i), ""))
		}
		for range txns {
			_, err := x.store.Txn(bounded(x.T)).Then(ops...).Commit()
			require.NoError(x, err)
		}
		for _, ch := range []clientv3.WatchChan{live, x.watch("/t/", clientv3.WithPrefix(), clientv3.WithRev(start))} {
			for seen := 0; seen < perTxn*txns; {
				n := len(next(x.T, ch).Events)
				require.Zero(x, n%perTxn)
				seen += n
			}
		}
	})
}

func TestKeepPeriodicProgressOnlyIfAsked(t *testing.T) {
	keep(t, nil, func(x *target) {
		rev := x.put("/other", "")
		unasked, asked := x.watch("/a"), x.watch("/b", clientv3.WithProgressNotify())
		x.put("/other", "")
		for range 2 {
			resp := next(x.T, asked)
			require.True(x, resp.IsProgressNotify())
			require.GreaterOrEqual(x, resp.Header.Revision, rev)
			rev = resp.Header.Revision
		}
		expect(x.T, unasked, x.put("/a", ""))
	})
}

func TestKeepRequestedProgressReachesTheSameMetadata(t *testing.T) {
	keep(t, except{"proxy": noProgress, "kine": "kine answers only while no other key is written"}, func(x *target) {
		a, b := x.watch("/a"), x.watch("/b")
		other := x.cli.Watch(withTenant(x.Context(), 1), "/a")
		for range 3 {
			rev := x.put("/c", "")
			require.NoError(x, x.cli.RequestProgress(x.Context()))
			for _, ch := range []clientv3.WatchChan{a, b} {
				resp := next(x.T, ch)
				require.True(x, resp.IsProgressNotify())
				require.Equal(x, rev, resp.Header.Revision)
			}
		}
		expect(x.T, other, x.put("/a", ""))
	})
}

func TestKeepProgressFollowsEvents(t *testing.T) {
	const early = "its progress overtakes events"
	keep(t, except{"proxy": noProgress, "kine": early, "etcd-3.4": early}, func(x *target) {
		first := x.put("/k", "")
		last := first
		for range 50 {
			last = x.put("/k", "")
		}
		ch := x.watch("/k", clientv3.WithRev(first))
		seen := first - 1
		// The server drops a request that comes during the catch-up, so callers repeat it.
		eventually(x.T, "progress", func() bool {
			require.NoError(x, x.cli.RequestProgress(x.Context()))
			select {
			case resp := <-ch:
				seen += int64(len(resp.Events))
				require.LessOrEqual(x, resp.Header.Revision, seen)
				return resp.IsProgressNotify()
			default:
				return false
			}
		})
		require.Equal(x, last, seen)
	})
}

func TestKeepAnOptionMayChangeTheKey(t *testing.T) {
	keep(t, nil, func(x *target) {
		ch := x.watch("/old", func(op *clientv3.Op) { op.WithKeyBytes([]byte("/new")) })
		x.put("/old", "")
		expect(x.T, ch, x.put("/new", ""))
	})
}

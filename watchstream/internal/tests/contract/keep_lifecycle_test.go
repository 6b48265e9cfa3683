package contract

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const noLink = "there is no connection to break"

func TestKeepWatchBlocksUntilTheServerHasItOrTheContextEnds(t *testing.T) {
	keep(t, except{"inprocess": noLink}, func(x *target) {
		x.watch("/open")
		x.link.Blackhole()
		ctx, cancel := context.WithCancel(x.Context())
		abandoned, kept := opening(ctx, x.cli, "/abandoned"), opening(x.Context(), x.cli, "/kept")
		x.put("/kept", "some round trips later")
		require.Empty(x, abandoned)
		require.Empty(x, kept)

		cancel()
		ch, _ := await(x.T, abandoned)
		expectClosed(x.T, ch)
		x.link.Heal()
		ch, _ = await(x.T, kept)
		expect(x.T, ch, x.put("/kept", ""))
	})
}

func TestKeepAnEndedContextGivesAClosedChannel(t *testing.T) {
	keep(t, nil, func(x *target) {
		ctx, cancel := context.WithCancel(x.Context())
		cancel()
		expectClosed(x.T, x.cli.Watch(ctx, "/k"))
	})
}

func TestKeepCompactionError(t *testing.T) {
	keep(t, nil, func(x *target) {
		old := x.put("/k", "")
		x.put("/k", "")
		at := x.put("/k", "")
		x.put("/k", "")
		x.compact(at)
		ch := x.watch("/k", clientv3.WithRev(old))
		resp := next(x.T, ch)
		requireSame(x.T, rpctypes.ErrCompacted, resp.Err())
		require.IsType(x, rpctypes.EtcdError{}, resp.Err())
		require.True(x, resp.Canceled)
		require.Equal(x, at, resp.CompactRevision)
		require.NotNil(x, resp.Header)
		expectClosed(x.T, ch)
	})
}

// refused returns the error of a watch that the server refuses.
func (x *target) refused(key string, opts ...clientv3.OpOption) error {
	x.Helper()
	// If the refusal ends its stream, the stock Watch may ask again on another, and Close
	// hangs if it meets the second refusal.
	if x.client == "stock" {
		x.watch("/keeps-the-stream")
	}
	return ending(x.T, x.watch(key, opts...))
}

func TestKeepARefusedWatchEndsWithAnError(t *testing.T) {
	keep(t, except{
		"kine":        "kine accepts an empty range",
		"stock/proxy": "the stock client panics on the proxy's refusal, which has no header",
	}, func(x *target) {
		require.Error(x, x.refused("/b", clientv3.WithRange("/a")))
	})
}

func TestKeepANegativeRevisionGetsTheServersOwnAnswer(t *testing.T) {
	keep(t, nil, func(x *target) {
		err := x.refused("/k", clientv3.WithRange("/k"), clientv3.WithRev(-1))
		if x.server == "etcd-3.4" {
			require.ErrorContains(x, err, "range is empty")
		} else {
			require.ErrorContains(x, err, rpctypes.ErrCompacted.Error())
		}
	})
}

func TestKeepABrokenConnectionIsRetried(t *testing.T) {
	keep(t, except{"inprocess": noLink}, func(x *target) {
		ch := x.watch("/k")
		for range 3 {
			expect(x.T, ch, x.put("/k", ""))
			x.link.Drop()
			expect(x.T, ch, x.put("/k", ""), x.put("/k", ""))
		}
	})
}

func TestKeepCancellingClosesTheChannelAndFreesTheServer(t *testing.T) {
	keep(t, nil, func(x *target) {
		survivor := x.watch("/survivor")
		ctx, cancel := context.WithCancel(x.Context())
		ch := x.cli.Watch(ctx, "/k")
		x.awaitWatchers(2)
		cancel()
		expectClosed(x.T, ch)
		x.awaitWatchers(1)
		expect(x.T, survivor, x.put("/survivor", ""))
	})
}

func TestKeepEveryWatchOwnsItsResponses(t *testing.T) {
	keep(t, except{"stock/inprocess": "the stock client gives all in-process watches one KeyValue"}, func(x *target) {
		x.put("/k", "old")
		vandal, victim := x.watch("/k", clientv3.WithPrevKV()), x.watch("/k", clientv3.WithPrevKV())
		rev := x.put("/k", "new")
		kept, defaced := next(x.T, victim), next(x.T, vandal)
		deface(&defaced)
		expect(x.T, victim, x.put("/k", "so that anything pooled is used again"))

		ev := kept.Events[0]
		require.Equal(x, rev, kept.Header.Revision)
		require.Equal(x, fmt.Sprint("PUT /k old new ", rev),
			fmt.Sprintf("%v %s %s %s %d", ev.Type, ev.Kv.Key, ev.PrevKv.Value, ev.Kv.Value, ev.Kv.ModRevision))
	})
}

func TestKeepAnUnreadWatchDelaysNoOther(t *testing.T) {
	keep(t, nil, func(x *target) {
		unread, read := x.watch("/k"), x.watch("/k")
		var revisions []int64
		for range 30 {
			rev := x.put("/k", "")
			expect(x.T, read, rev)
			revisions = append(revisions, rev)
		}
		expect(x.T, unread, revisions...)
	})
}

// The stock Watcher's Close races with its receiver. If that is first to see the stream end, Close
// returns the cancellation or the watches get it. Ours never does either.

func (x *target) close(w clientv3.Watcher) {
	x.Helper()
	if err := w.Close(); err != nil {
		x.requireStockCancellation(err)
	}
}

func (x *target) expectEndedByClose(ch clientv3.WatchChan) {
	x.Helper()
	if resp, open := await(x.T, ch); open {
		x.requireStockCancellation(resp.Err())
		expectClosed(x.T, ch)
	}
}

func (x *target) requireStockCancellation(err error) {
	x.Helper()
	require.Equal(x, "stock", x.client, "Close caused the error %v", err)
	require.True(x, errors.Is(err, context.Canceled) || status.Code(err) == codes.Canceled, "Close caused the error %v", err)
}

func TestKeepCloseEndsEverythingButTheConnection(t *testing.T) {
	keep(t, nil, func(x *target) {
		unread, read := x.watch("/k"), x.watch("/k")
		expect(x.T, read, x.put("/k", ""), x.put("/k", ""), x.put("/k", ""))
		x.close(x.cli.Watcher)
		x.close(x.cli.Watcher)

		x.expectEndedByClose(read)
		for open := true; open; {
			_, open = await(x.T, unread)
		}
		expectClosed(x.T, x.watch("/k"))
		require.Error(x, x.cli.RequestProgress(x.Context()))
		put(x.T, x.cli, "/k", "")
		x.awaitWatchers(0)
	})
}

func TestKeepCloseLeavesNoGoroutine(t *testing.T) {
	eachTargetAlone(t, allClients, except{"proxy": "the proxy in this process starts goroutines of its own"}, func(x *target) {
		put(x.T, x.cli, "/k", "to connect")
		x.put("/k", "to connect")
		if x.cluster != nil {
			put(x.T, x.cluster.Client(), "/k", "to connect")
		}
		before := goleak.IgnoreCurrent()
		x.watch("/k")
		expect(x.T, x.watch("/k"), x.put("/k", ""), x.put("/k", ""), x.put("/k", ""))
		x.close(x.cli.Watcher)
		goleak.VerifyNone(x, before)
	})
}

func TestKeepClosingTheClientEndsItsWatches(t *testing.T) {
	keep(t, nil, func(x *target) {
		ch := x.watch("/k")
		_ = x.cli.Close() // an in-process client always reports its own cancellation
		x.expectEndedByClose(ch)
	})
}

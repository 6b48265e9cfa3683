package keyed

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
	"github.com/watchstream/etcdwatch/watchstream/keyed"
)

// describing returns a small Dispatcher that sends a description of each event.
func describing[E any](t *testing.T, describe func(E) string) (*keyed.Dispatcher[E], <-chan keyed.Item[string]) {
	handled := make(chan keyed.Item[string])
	d, err := keyed.New(keyed.Config[E]{Concurrency: 2, MaxPending: 1, Handle: func(ctx context.Context, key string, event E) error {
		select {
		case handled <- keyed.Item[string]{Key: key, Event: describe(event)}:
		case <-ctx.Done():
		}
		return nil
	}})
	require.NoError(t, err)
	return d, handled
}

func eventType(e *clientv3.Event) string { return e.Type.String() }

func byKey(handled <-chan keyed.Item[string], n int) map[string][]string {
	got := map[string][]string{}
	for range n {
		item := <-handled
		got[item.Key] = append(got[item.Key], item.Event)
	}
	return got
}

// startEtcd returns a cluster, and a function that commits ops to it as one revision.
func startEtcd(t *testing.T) (*embedtest.Cluster, func(ops ...clientv3.Op)) {
	cluster := embedtest.Start(t)
	return cluster, func(ops ...clientv3.Op) {
		_, err := cluster.Client().Txn(t.Context()).Then(ops...).Commit()
		require.NoError(t, err)
	}
}

func TestAWatchIsHandledByKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, do := startEtcd(t)
		cli := cluster.Client()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		d, handled := describing(t, eventType)
		watch := cli.Watch(ctx, "w/", clientv3.WithPrefix())
		ended := make(chan error)
		go func() {
			_, err := keyed.FromWatch(ctx, d, watch)
			ended <- err
		}()
		do(clientv3.OpPut("w/a", ""), clientv3.OpPut("w/b", ""))
		do(clientv3.OpDelete("w/a"), clientv3.OpPut("w/b", ""))

		require.Equal(t, map[string][]string{"w/a": {"PUT", "DELETE"}, "w/b": {"PUT", "PUT"}}, byKey(handled, 4))
		drain(t, d)
		require.ErrorIs(t, <-ended, keyed.ErrStopped)
	})
}

func TestAnInformersChangesAreHandledByKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, do := startEtcd(t)
		cli := cluster.Client()
		ctx := t.Context()
		do(clientv3.OpPut("i/a", "1"))
		inf, err := informer.New(ctx, cli, "i/")
		require.NoError(t, err)
		defer inf.Stop()
		d, handled := describing(t, func(c informer.Change) string { return fmt.Sprint(c.Type, " ", c.KV.Value) })
		ended := make(chan error)
		go func() {
			_, err := keyed.FromChanges(ctx, d, inf.Changes(ctx))
			ended <- err
		}()
		require.Equal(t, map[string][]string{"i/a": {"added 1"}}, byKey(handled, 1))
		do(clientv3.OpPut("i/a", "2"), clientv3.OpPut("i/b", "3"))
		do(clientv3.OpDelete("i/a"))

		require.Equal(t, map[string][]string{"i/a": {"updated 2", "deleted 2"}, "i/b": {"added 3"}}, byKey(handled, 3))
		inf.Stop()
		require.ErrorIs(t, <-ended, informer.ErrStopped)
		drain(t, d)
	})
}

func TestAWatchsErrorIsReturnedAsItIs(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, do := startEtcd(t)
		cli := cluster.Client()
		do(clientv3.OpPut("k", ""))
		_, err := cluster.Compact(t.Context())
		require.NoError(t, err)
		d, _ := describing(t, eventType)
		_, err = keyed.FromWatch(t.Context(), d, cli.Watch(t.Context(), "k", clientv3.WithRev(1)))
		require.Equal(t, rpctypes.ErrCompacted, err)
	})
}

func drain[E any](t *testing.T, d *keyed.Dispatcher[E]) {
	t.Helper()
	_, err := d.Stop(t.Context())
	require.NoError(t, err)
}

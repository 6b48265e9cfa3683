package informer_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// afterTheList returns a server with a silent watch, where fail answers all reads but the first.
func afterTheList(fail func(context.Context) error) *broken {
	b := &broken{fail: func(ctx context.Context, n int64) error {
		if n == 1 {
			return nil
		}
		return fail(ctx)
	}}
	b.silent.Store(true)
	return b
}

func TestAnIdleInformerCostsEtcdLittleAndNoMoreInAFailure(t *testing.T) {
	for name, c := range map[string]struct {
		err         error
		least, most int64 // reads in an hour
	}{
		"healthy":        {nil, 180, 360},
		"no leader":      {rpctypes.ErrNoLeader, 180, 360},
		"denied":         {rpctypes.ErrPermissionDenied, 180, 360},
		"wrong password": {rpctypes.ErrAuthFailed, 12, 27},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := afterTheList(func(context.Context) error { return c.err })
				inf := server.start(t)
				time.Sleep(20*time.Second + time.Millisecond)
				require.Equal(t, c.err, inf.Status().LastError)
				time.Sleep(time.Hour - 20*time.Second)
				require.GreaterOrEqual(t, server.reads.Load()-1, c.least)
				require.LessOrEqual(t, server.reads.Load()-1, c.most)
			})
		})
	}
}

func TestAnInformerThatIsReadSendsNoHeartbeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := afterTheList(func(context.Context) error { return nil })
		inf := server.start(t)
		for range 100 {
			_, err := inf.Snapshot(t.Context())
			require.NoError(t, err)
			time.Sleep(9 * time.Second)
		}
		require.EqualValues(t, 1+100, server.reads.Load())
	})
}

func TestADeadLinkShowsWithin30Seconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		inf := afterTheList(func(ctx context.Context) error {
			<-ctx.Done()
			return ctx.Err()
		}).start(t)
		time.Sleep(30*time.Second + time.Millisecond)
		require.ErrorContains(t, inf.Status().LastError, "no answer within 10s")
		require.Equal(t, began, inf.Status().LastContact)
	})
}

func TestWatchesThatKeepFailingShowThoughReadsSucceed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.InfoLevel)
		server := &broken{fail: func(context.Context, int64) error { return nil }}
		inf := server.start(t, informer.WithLogger(zap.New(core)))
		time.Sleep(time.Second)
		logs.TakeAll()
		for range 600 {
			require.ErrorIs(t, inf.Status().LastError, rpctypes.ErrCompacted)
			time.Sleep(100 * time.Millisecond)
		}
		require.Empty(t, logs.All())

		server.silent.Store(true)
		time.Sleep(7 * time.Second)
		require.NoError(t, inf.Status().LastError)
		require.Equal(t, 1, logs.Len())
	})
}

// unopened is a Watcher whose calls wait until the channel is closed.
type unopened struct {
	clientv3.Watcher
	open chan struct{}
}

func (u unopened) Watch(ctx context.Context, _ string, _ ...clientv3.OpOption) clientv3.WatchChan {
	select {
	case <-u.open:
	case <-ctx.Done():
	}
	return make(chan clientv3.WatchResponse)
}

func TestAWatchThatDoesNotOpenShowsThoughReadsSucceed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server, watcher := afterTheList(func(context.Context) error { return nil }), unopened{open: make(chan struct{})}
		inf, err := informer.New(t.Context(), &clientv3.Client{KV: server, Watcher: watcher}, "p/")
		require.NoError(t, err)
		defer inf.Stop()
		time.Sleep(9 * time.Second)
		require.NoError(t, inf.Status().LastError)
		time.Sleep(time.Minute)
		require.ErrorContains(t, inf.Status().LastError, "the watch has not opened")

		close(watcher.open)
		time.Sleep(2 * time.Second)
		require.NoError(t, inf.Status().LastError)
	})
}

func TestARefusalIsLoggedOnceEvenDuringAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.InfoLevel)
		began := time.Now()
		afterTheList(func(context.Context) error {
			if time.Since(began)/time.Minute%2 == 0 {
				return rpctypes.ErrNoLeader
			}
			return rpctypes.ErrPermissionDenied
		}).start(t, informer.WithLogger(zap.New(core)))
		time.Sleep(time.Hour)
		require.Equal(t, 2, logs.Len())
		require.Equal(t, rpctypes.ErrPermissionDenied.Error(), logs.All()[1].ContextMap()["error"])
	})
}

func TestStatusBeforeTheFirstListAndAfterStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		down := errors.New("down")
		inf := (&broken{fail: func(context.Context, int64) error { return down }}).start(t)
		synctest.Wait()
		require.Equal(t, informer.Status{LastError: down}, inf.Status())
		inf.Stop()
		require.Equal(t, informer.Status{LastError: informer.ErrStopped}, inf.Status())
	})
}

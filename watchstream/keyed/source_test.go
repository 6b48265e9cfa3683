package keyed_test

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/keyed"
)

func TestEveryEventReadFromAWatchIsAccountedForAtStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events []*clientv3.Event
		for i := range 5 {
			events = append(events, &clientv3.Event{Kv: &mvccpb.KeyValue{Key: []byte("k"), Version: int64(i)}})
		}
		watch := make(chan clientv3.WatchResponse, 1)
		watch <- clientv3.WatchResponse{Events: events}
		d, err := keyed.New(keyed.Config[*clientv3.Event]{MaxPending: 1, Handle: func(ctx context.Context, _ string, _ *clientv3.Event) error {
			<-ctx.Done()
			return nil
		}})
		require.NoError(t, err)
		rest := make(chan []*clientv3.Event)
		go func() {
			events, err := keyed.FromWatch(t.Context(), d, watch)
			assert.ErrorIs(t, err, keyed.ErrStopped)
			rest <- events
		}()
		synctest.Wait()

		now, cancel := context.WithCancel(t.Context())
		cancel()
		left, err := d.Stop(now)
		require.ErrorIs(t, err, context.Canceled)
		require.Equal(t, events, append([]*clientv3.Event{left.Running[0].Event, left.Pending[0].Event}, <-rest...))
	})
}

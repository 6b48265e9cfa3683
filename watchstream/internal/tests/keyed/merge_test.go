package keyed

import (
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/merge"
)

func TestWatchesOfTwoClustersAreMergedAndThenReleased(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx := t.Context()
		east, west := embedtest.Start(t), embedtest.Start(t)
		ours, err := watchstream.New(east.Client())
		require.NoError(t, err)
		defer func() { require.NoError(t, ours.Close()) }()
		write := func() {
			for i := range 5 {
				for _, c := range []*embedtest.Cluster{east, west} {
					_, err := c.Client().Put(ctx, "k", fmt.Sprint(i))
					require.NoError(t, err)
				}
			}
		}
		write()
		_, err = east.Compact(ctx)
		require.NoError(t, err)

		m, err := merge.New(ctx,
			merge.Watch("east", ours, "k"),
			merge.Watch("west", west.Client(), "k"),
			merge.Watch("too old", ours, "k", clientv3.WithRev(1)),
		)
		require.NoError(t, err)
		defer m.Stop()
		<-m.Opened()
		write()

		got := map[string]string{}
		for len(got["east"]) < 5 || len(got["west"]) < 5 || got["too old"] == "" {
			item := <-m.Items()
			if item.Err != nil {
				got[item.Source] += item.Err.Error()
			}
			for _, event := range item.Response.Events {
				got[item.Source] += string(event.Kv.Value)
			}
		}
		require.Equal(t, map[string]string{"east": "01234", "west": "01234", "too old": rpctypes.ErrCompacted.Error()}, got)

		write() // which nobody reads
		m.Stop()
		require.NoError(t, east.WaitWatchers(ctx, 0)) // The count covers both clusters.
	})
}

package embedtest_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestAWatchOutlastsATenMinuteOutageInVirtualTime(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), embedtest.WithTLS(), embedtest.WithAuth())
		link, err := c.Member(0).NewLink()
		require.NoError(t, err)
		cli, err := c.NewClient(embedtest.Via(link.Endpoint()))
		require.NoError(t, err)
		watch := cli.Watch(t.Context(), "config")

		link.Blackhole()
		_, err = c.Client().Put(t.Context(), "config", "new")
		require.NoError(t, err)
		time.Sleep(10 * time.Minute)
		require.Empty(t, watch)
		link.Heal()
		require.Equal(t, "new", string((<-watch).Events[0].Kv.Value))
	})
}

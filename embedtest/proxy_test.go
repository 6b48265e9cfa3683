package embedtest_test

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestAProxyServesEveryService(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string][]embedtest.Option{
		"plain":        nil,
		"TLS and auth": {embedtest.WithTLS(), embedtest.WithAuth()},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				c := embedtest.Start(t, opts...)
				proxy, err := c.NewProxy()
				require.NoError(t, err)
				cli, ctx := newClient(t, c, embedtest.Via(proxy.Endpoint())), within(t, patience)

				ch := cli.Watch(ctx, "k")
				requireEvent(t, ch, put(t, cli, "k"))
				lease, err := cli.Grant(ctx, 60)
				require.NoError(t, err)
				require.NoError(t, second(cli.KeepAliveOnce(ctx, lease.ID)))
				require.NoError(t, second(cli.MemberList(ctx)))
				require.NoError(t, second(cli.Status(ctx, proxy.Endpoint())))
				require.NoError(t, second(cli.AuthStatus(ctx)))

				require.NoError(t, proxy.Close())
				require.NoError(t, proxy.Close())
			})
		})
	}
}

func TestAProxyLendsNoRightsOfItsOwn(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t, embedtest.WithAuth())
	ctx := within(t, patience)
	require.NoError(t, c.AddUser(ctx, "app", "secret", "app/"))
	proxy, err := c.NewProxy()
	require.NoError(t, err)
	_, err = newClient(t, c, embedtest.Via(proxy.Endpoint()), embedtest.AsUser("app", "secret")).Get(ctx, "other")
	require.ErrorIs(t, err, rpctypes.ErrPermissionDenied)
}

func TestLoadAProxyWithAuthClosesAtAnyMoment(t *testing.T) {
	if testing.Short() {
		t.Skip("a load test")
	}
	t.Parallel()
	c := embedtest.Start(t, embedtest.WithAuth())
	for i := range 100 {
		proxy, err := c.NewProxy()
		require.NoError(t, err)
		if i%2 == 0 {
			get(t, newClient(t, c, embedtest.Via(proxy.Endpoint())), "k")
		}
		require.NoError(t, proxy.Close())
	}
}

package embedtest_test

import (
	"crypto/tls"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/client/pkg/v3/transport"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestAUserReachesOnlyItsPrefix(t *testing.T) {
	t.Parallel()
	for name, opt := range map[string]embedtest.Option{"simple": embedtest.WithAuth(), "jwt": embedtest.WithJWT(time.Minute)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				c := embedtest.Start(t, opt)
				ctx := within(t, patience)
				require.NoError(t, c.AddUser(ctx, "app", "secret", "app/"))
				require.ErrorContains(t, c.AddUser(ctx, "app", "secret", "other/"), "already exists")
				require.ErrorContains(t, c.AddUser(ctx, "nobody", "", "x"), "needs a name and a password")

				cli := newClient(t, c, embedtest.AsUser("app", "secret"))
				put(t, cli, "app/k")
				_, err := cli.Get(ctx, "other/k")
				require.ErrorIs(t, err, rpctypes.ErrPermissionDenied)
				put(t, c.Client(), "other/k")

				_, err = c.NewClient(embedtest.AsUser("app", "wrong"))
				require.ErrorIs(t, err, rpctypes.ErrAuthFailed)
				_, err = c.InProcessClient().Get(c.Member(0).Server().AuthStore().WithRoot(ctx), "other/k")
				require.NoError(t, err)
			})
		})
	}
}

func TestAddUserNeedsAuth(t *testing.T) {
	t.Parallel()
	require.ErrorContains(t, embedtest.Start(t).AddUser(t.Context(), "app", "secret", "app/"), "WithAuth")
}

func TestTokensExpire(t *testing.T) {
	t.Parallel()
	const ttl = time.Minute
	for name, opt := range map[string]embedtest.Option{"simple": embedtest.WithSimpleTokens(ttl), "jwt": embedtest.WithJWT(ttl)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				c := embedtest.Start(t, opt)
				login, err := c.Client().Authenticate(within(t, patience), embedtest.RootUser, embedtest.RootPassword)
				require.NoError(t, err)
				ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs(rpctypes.TokenFieldNameGRPC, login.Token))
				expired := func() bool { return second(c.Member(0).Server().AuthInfoFromCtx(ctx)) != nil }
				require.False(t, expired())
				time.Sleep(ttl - 2*time.Second)
				require.False(t, expired())
				// That look renewed a simple token, and etcd looks for old ones once a second.
				time.Sleep(ttl + 2*time.Second)
				require.True(t, expired())
			})
		})
	}
}

func TestTLSFilesAreWhatAClientNeeds(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t, embedtest.WithTLS())
	files := c.TLSFiles()
	full, err := transport.TLSInfo{TrustedCAFile: files.CA, CertFile: files.Cert, KeyFile: files.Key}.ClientConfig()
	require.NoError(t, err)
	put(t, newClient(t, c, func(cfg *clientv3.Config) { cfg.TLS = full }), "k")

	conn, err := tls.Dial("tcp", c.Member(0).Endpoint(), &tls.Config{RootCAs: full.RootCAs, NextProtos: []string{"h2"}})
	require.NoError(t, err)
	_, err = conn.Read(make([]byte, 1))
	require.ErrorContains(t, err, "certificate required")
	_ = conn.Close()
}

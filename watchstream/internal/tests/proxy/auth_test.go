package proxy

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// withUsers returns a cluster where alice and bob each may use their own prefix.
func withUsers(t *testing.T, opts ...embedtest.Option) *embedtest.Cluster {
	c := embedtest.Start(t, append(opts, embedtest.WithAuth())...)
	for _, user := range []string{"alice", "bob"} {
		require.NoError(t, c.AddUser(t.Context(), user, "password", "/"+user+"/"))
	}
	return c
}

func TestEtcdChecksEveryWatchAndCall(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, withUsers(t), serve.ProxyConfig{}, watchstream.WithSharedPrefix("/"))
		root := r.client().Watch(r.ctx, "/", clientv3.WithPrefix())
		alice := r.client(embedtest.AsUser("alice", "password"))
		own := alice.Watch(r.ctx, "/alice/k")

		for user, want := range map[string]error{"bob": rpctypes.ErrPermissionDenied, "": rpctypes.ErrUserEmpty} {
			cli := r.client(embedtest.AsUser(user, "password"))
			resp := r.next(cli.Watch(r.ctx, "/alice/k"))
			require.ErrorContains(t, resp.Err(), want.Error())
			_, err := cli.Get(r.ctx, "/alice/k")
			require.ErrorIs(t, err, want)
		}
		_, err := alice.Authenticate(r.ctx, "alice", "wrong")
		require.ErrorIs(t, err, rpctypes.ErrAuthFailed)

		rev := r.put("/alice/k", "")
		r.expect(own, rev)
		r.expect(root, rev)
	})
}

func TestWatchesWithOneTokenShareAndAreStillCheckedEach(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, withUsers(t), serve.ProxyConfig{})
		login, err := r.client().Authenticate(r.ctx, "alice", "password")
		require.NoError(t, err)
		for _, name := range []string{rpctypes.TokenFieldNameSwagger, rpctypes.TokenFieldNameGRPC, rpctypes.TokenFieldNameGRPC} {
			ctx := metadata.AppendToOutgoingContext(r.ctx, name, login.Token)
			require.False(t, r.raw(ctx, r.proxy.Endpoint).ask(watchOf("/alice/k")).Canceled)
		}
		require.Equal(t, 2, r.proxy.Watcher.Stats().Feeds)

		_, err = r.cluster.Client().UserRevokeRole(r.ctx, "alice", "alice")
		require.NoError(t, err)
		ctx := metadata.AppendToOutgoingContext(r.ctx, rpctypes.TokenFieldNameGRPC, login.Token)
		require.True(t, r.raw(ctx, r.proxy.Endpoint).ask(watchOf("/alice/k")).Canceled)
	})
}

func TestAClientWhoseTokenHasLapsedIsMadeToLogInAgain(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := withUsers(t, embedtest.WithJWT(time.Hour))
		r := rigOf(t, c, serve.ProxyConfig{})
		link := r.link(c.Endpoints()[0])
		r.proxy = Start(t, []string{link.Endpoint()}, serve.ProxyConfig{})
		ch := r.client(embedtest.AsUser("alice", "password")).Watch(r.ctx, "/alice/k")
		r.expect(ch, r.put("/alice/k", ""))

		require.NoError(t, c.AddUser(r.ctx, "carol", "password", "/carol/")) // any change makes all tokens stale
		link.Blackhole()
		missed := r.fill("/alice/k", 3, 0)
		link.Drop()
		link.Heal()
		r.expect(ch, missed...)
		r.expect(ch, r.put("/alice/k", ""))
	})
}

func TestAProxyTakesNoClientThatHasALogin(t *testing.T) {
	t.Parallel()
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: withUsers(t).Endpoints(), Username: "alice", Password: "password", Logger: zap.NewNop()})
	require.NoError(t, err)
	defer cli.Close() //nolint:errcheck // it reports that its context has ended
	_, err = serve.NewProxy(cli, serve.ProxyConfig{})
	require.ErrorContains(t, err, "has a login")
}

func TestATokenThatEtcdHoldsDelaysNoOtherClientOnceItsStreamHasEnded(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, withUsers(t, embedtest.WithSimpleTokens(time.Hour)), serve.ProxyConfig{})
		past := r.put("/bob/old", "")
		r.fill("/other", 20, 0) // so that a watch from there needs the catch-up stream
		snapshot, err := r.cluster.Snapshot(r.ctx)
		require.NoError(t, err)
		r.fill("/other", 50, 0) // a token names a raft index, which the restored cluster must not reach soon
		login, err := r.client().Authenticate(r.ctx, "alice", "password")
		require.NoError(t, err)
		alice := r.raw(metadata.AppendToOutgoingContext(r.ctx, rpctypes.TokenFieldNameGRPC, login.Token), r.proxy.Endpoint)
		require.False(t, alice.ask(watchOf("/alice/k")).Canceled)

		require.NoError(t, r.cluster.Restore(r.ctx, snapshot))
		for err == nil {
			_, err = alice.Recv()
		}
		require.ErrorContains(t, err, "neither accepts nor refuses the token")
		time.Sleep(20 * time.Second)

		bob := r.client(embedtest.AsUser("bob", "password"))
		r.expect(bob.Watch(r.ctx, "/bob/k"), r.put("/bob/k", ""))
		began := time.Now()
		r.expect(bob.Watch(r.ctx, "/bob/old", clientv3.WithRev(past)), past)
		require.Less(t, time.Since(began), time.Second, "the catch-up stream waited for the audit")
	})
}

func TestAWatchOutlivesALoginThatMeetsAnElection(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := rigOf(t, withUsers(t, embedtest.WithMembers(2)), serve.ProxyConfig{})
		link := r.link(r.proxy.Endpoint)
		cli := r.client(embedtest.Via(link.Endpoint()), embedtest.AsUser("alice", "password"))
		ch := cli.Watch(r.ctx, "/alice/k")
		r.expect(ch, r.put("/alice/k", ""))

		r.cluster.Member(1).Partition()
		link.Drop() // as the proxy itself may end the stream, where a member would have kept it
		time.Sleep(time.Second)
		_, err := cli.Authenticate(r.ctx, "alice", "password")
		require.IsType(t, rpctypes.EtcdError{}, err, "a login with a deadline gets etcd's own error")

		time.Sleep(time.Second)
		r.cluster.Member(1).Heal()
		time.Sleep(5 * time.Second)
		r.expect(ch, r.put("/alice/k", ""))
	})
}

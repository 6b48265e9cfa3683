package contract

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
)

func TestAStaleTokenFailsNoNewWatchAndDisturbsNoOldOne(t *testing.T) {
	t.Parallel()
	expire := func(*testing.T, *embedtest.Cluster) { time.Sleep(4 * time.Second) }
	for name, tc := range map[string]struct {
		tokens embedtest.Option
		opts   []watchstream.Option
		spoil  func(*testing.T, *embedtest.Cluster)
	}{
		// A simple token lives while it is used, so it expires only if the checks are off.
		"revoked simple token": {tokens: embedtest.WithSimpleTokens(time.Hour), spoil: func(t *testing.T, c *embedtest.Cluster) {
			_, err := c.Client().UserChangePassword(bounded(t), embedtest.RootUser, embedtest.RootPassword)
			require.NoError(t, err)
		}},
		"expired simple token": {tokens: embedtest.WithSimpleTokens(2 * time.Second), spoil: expire, opts: []watchstream.Option{watchstream.WithStallTimeout(0)}},
		"expired JWT":          {tokens: embedtest.WithJWT(2 * time.Second), spoil: expire},
		"outdated JWT": {tokens: embedtest.WithJWT(time.Hour), spoil: func(t *testing.T, c *embedtest.Cluster) {
			require.NoError(t, c.AddUser(bounded(t), "another", "password", "/another/"))
		}},
	} {
		inBubble(t, name, func(t *testing.T) {
			c := embedtest.Start(t, tc.tokens)
			_, w := connect(t, c, nil, tc.opts...)
			oldCtx, cancelOld := context.WithCancel(t.Context())
			old := w.Watch(oldCtx, "/k")
			tc.spoil(t, c)
			// Were the old watch moved to a new stream, this would end it.
			put(t, c.Client(), "/other", "")
			put(t, c.Client(), "/other", "")
			compact(t, c)

			twin, other := w.Watch(t.Context(), "/k"), w.Watch(t.Context(), "/", clientv3.WithPrefix())
			rev := put(t, c.Client(), "/k", "")
			require.NoError(t, w.RequestProgress(t.Context()))
			for _, ch := range []clientv3.WatchChan{old, twin, other} {
				expect(t, ch, rev)
				resp := next(t, ch)
				require.True(t, resp.IsProgressNotify())
			}
			requireNoAlarm(t, w)
			require.Equal(t, 2, w.Stats().Streams, "which shows that the token was refused")
			cancelOld()
			eventually(t, "the old stream to end", func() bool { return w.Stats().Streams == 1 })
		})
	}
}

func TestAFixedTokenThatIsInvalidIsReported(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithJWT(time.Hour))
		var tr traffic
		_, w := connect(t, c, []embedtest.ClientOption{embedtest.AsUser("", ""), tr.option})
		ctx := metadata.AppendToOutgoingContext(t.Context(), rpctypes.TokenFieldNameGRPC, "invalid")
		requireSame(t, rpctypes.ErrInvalidAuthToken, ending(t, w.Watch(ctx, "/k")))
		require.LessOrEqual(t, tr.streams.Load(), int64(4))
	})
}

func TestPermissionDeniedIsReportedAtOnce(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		require.NoError(t, c.AddUser(bounded(t), "user", "password", "/mine/"))
		var tr traffic
		_, w := connect(t, c, []embedtest.ClientOption{embedtest.AsUser("user", "password"), tr.option})
		mine := w.Watch(t.Context(), "/mine/k")
		requireSame(t, rpctypes.ErrPermissionDenied, ending(t, w.Watch(t.Context(), "/theirs")))
		expect(t, mine, put(t, c.Client(), "/mine/k", ""))
		require.Equal(t, int64(1), tr.streams.Load())
	})
}

func TestAJoinersPermissionIsChecked(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		require.NoError(t, c.AddUser(bounded(t), "user", "password", "/mine/"))
		_, w := connect(t, c, []embedtest.ClientOption{embedtest.AsUser("user", "password")})
		first := w.Watch(t.Context(), "/mine/k")

		revoke(t, c, "user")
		requireSame(t, rpctypes.ErrPermissionDenied, ending(t, w.Watch(t.Context(), "/mine/k")))
		expect(t, first, put(t, c.Client(), "/mine/k", "")) // as with the stock client
	})
}

func TestAWrongPasswordIsReportedAtOnceAndNeverLogged(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		require.NoError(t, c.AddUser(bounded(t), "user", "secret", "/mine/"))
		var tr traffic
		core, logs := observer.New(zap.DebugLevel)
		_, w := connect(t, c, []embedtest.ClientOption{
			embedtest.AsUser("user", "secret"), tr.option, func(cfg *clientv3.Config) { cfg.Logger = zap.New(core) },
		})
		old := w.Watch(t.Context(), "/mine/k")
		_, err := c.Client().UserChangePassword(bounded(t), "user", "changed")
		require.NoError(t, err)

		before := tr.calls.Load()
		requireSame(t, rpctypes.ErrAuthFailed, ending(t, w.Watch(t.Context(), "/mine/k")))
		require.LessOrEqual(t, tr.calls.Load()-before, int64(3), "one login, and perhaps a periodic check with its own")
		expect(t, old, put(t, c.Client(), "/mine/k", "secret"))
		eventually(t, "the failure to be logged", func() bool { return logs.FilterMessage("watch stream failed").Len() == 1 })
		for _, line := range logs.All() {
			require.NotContains(t, fmt.Sprint(line.Message, line.ContextMap()), "secret")
		}
	})
}

func TestAFixedTokenThatExpiresIsNoStall(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithJWT(2*time.Second))
		link := newLink(t, c.Member(0).Endpoint())
		link.SetDelay(4 * time.Millisecond)
		var tr traffic
		cli, w := connect(t, c, []embedtest.ClientOption{embedtest.Via(link.Endpoint()), embedtest.AsUser("", ""), tr.option})
		login, err := cli.Authenticate(bounded(t), embedtest.RootUser, embedtest.RootPassword)
		require.NoError(t, err)
		ch := w.Watch(metadata.AppendToOutgoingContext(t.Context(), rpctypes.TokenFieldNameGRPC, login.Token), "/k")
		time.Sleep(quietSpell)
		expect(t, ch, put(t, c.Client(), "/k", ""))
		requireNoAlarm(t, w)
		require.LessOrEqual(t, tr.calls.Load(), int64(12))
	})
}

func TestAPartitionIsNoticedByAUserWhoMayNoLongerRead(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), embedtest.WithAuth())
		require.NoError(t, c.AddUser(bounded(t), "user", "password", "/mine/"))
		_, w := connect(t, c, []embedtest.ClientOption{embedtest.Via(c.Member(0).Endpoint()), embedtest.AsUser("user", "password")})
		w.Watch(t.Context(), "/mine/k")
		revoke(t, c, "user")
		time.Sleep(quietSpell)

		c.Member(0).Partition()
		noticed := within(t, noticeTime)
		eventually(t, "the stall", func() bool { return w.Stats().StalledStreams == 1 })
		noticed()
	})
}

func revoke(t *testing.T, c *embedtest.Cluster, name string) {
	user, err := c.Client().UserGet(bounded(t), name)
	require.NoError(t, err)
	_, err = c.Client().UserRevokeRole(bounded(t), name, user.Roles[0])
	require.NoError(t, err)
}

// A connection that New dials logs in with its own copy of the password, which no healthy client uses.
func TestAWrongPasswordOnAConnectionOfNewsIsNeverLogged(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		require.NoError(t, c.AddUser(bounded(t), "user", "secret", "/mine/"))
		core, logs := observer.New(zap.DebugLevel)
		endpoint := c.Member(0).Endpoint()
		cfg := configOf(c, embedtest.AsUser("user", "secret"))
		cfg.Logger = zap.New(core)
		cli := byStock.client(t, cfg)
		spare, err := clientcompat.NewDialer(cli).Dial(bounded(t), endpoint)
		require.NoError(t, err)
		t.Cleanup(func() { _ = spare.Close() })
		_, err = c.Client().UserChangePassword(bounded(t), "user", "changed")
		require.NoError(t, err)

		_, err = spare.Stream(bounded(t), true, &grpc.StreamDesc{ServerStreams: true}, "/etcdserverpb.Watch/Watch", nil)
		require.ErrorIs(t, rpctypes.Error(err), rpctypes.ErrAuthFailed)
		require.NotZero(t, logs.Len(), "the client logs elsewhere")
		for _, line := range logs.All() {
			require.NotContains(t, fmt.Sprint(line.Message, line.ContextMap()), "secret")
		}
	})
}

// loginCounter gives anyone a token.
type loginCounter struct {
	pb.UnimplementedAuthServer
	logins atomic.Int64
}

func (c *loginCounter) Authenticate(context.Context, *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	c.logins.Add(1)
	return &pb.AuthenticateResponse{Header: header(1), Token: "token"}, nil
}

// refuseTokens is a member that accepts no token, as one with a wrong clock or JWT key does.
func refuseTokens(s *scene) error {
	for {
		req, err := s.Recv()
		if err != nil {
			return err
		}
		reason := rpctypes.ErrGRPCInvalidAuthToken
		if req.GetCreateRequest().GetStartRevision() < 0 {
			reason = rpctypes.ErrCompacted
		}
		s.send(&pb.WatchResponse{Header: header(1), WatchId: -1, Created: true, Canceled: true, CancelReason: reason.Error()})
	}
}

func TestLoginsBackOffWhileEveryTokenIsRefused(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		listener, err := embedtest.Listen()
		require.NoError(t, err)
		server, auth := grpc.NewServer(), new(loginCounter)
		pb.RegisterAuthServer(server, auth)
		pb.RegisterWatchServer(server, script{run: refuseTokens})
		go server.Serve(listener) //nolint:errcheck // it ends with Stop
		t.Cleanup(server.Stop)

		w := install(t, dial(t, clientv3.Config{Endpoints: []string{listener.Addr().String()}, Username: "user", Password: "password"}))

		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		w.Watch(ctx, "/k")
		require.LessOrEqual(t, auth.logins.Load(), int64(20))
	})
}

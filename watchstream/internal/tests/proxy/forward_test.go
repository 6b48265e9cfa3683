package proxy

import (
	"context"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3lock/v3lockpb"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

func TestEveryServiceOfEtcdIsPassedOnUncached(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		cli := r.client()
		for _, value := range []string{"old", strings.Repeat("new", 400*kib)} {
			r.put("/k", value)
			got, err := cli.Get(r.ctx, "/k", clientv3.WithSerializable())
			require.NoError(t, err)
			require.Equal(t, value, string(got.Kvs[0].Value))
		}
		_, err := cli.Get(r.ctx, "/k", clientv3.WithRev(1000))
		require.Equal(t, rpctypes.ErrFutureRev, err)
		_, err = cli.Put(r.ctx, "/k", strings.Repeat("v", 1600*kib))
		require.Equal(t, rpctypes.ErrRequestTooLarge, err)

		lease, err := cli.Grant(r.ctx, 60)
		require.NoError(t, err)
		_, err = cli.KeepAliveOnce(r.ctx, lease.ID)
		require.NoError(t, err)
		_, err = cli.Status(r.ctx, r.proxy.Endpoint)
		require.NoError(t, err)
		r.cluster.Member(0).Server().Backend().ForceCommit()
		snapshot, err := cli.Snapshot(r.ctx)
		require.NoError(t, err)
		size, err := io.Copy(io.Discard, snapshot)
		require.NoError(t, err)
		require.Greater(t, size, int64(1200*kib))

		// Taking a lock would leave goroutines in the embedded server, so make interop does that on etcd 3.5.
		_, err = v3lockpb.NewLockClient(cli.ActiveConnection()).Unlock(r.ctx, &v3lockpb.UnlockRequest{Key: []byte("/k")})
		require.NoError(t, err)
		got, err := cli.Get(r.ctx, "/k")
		require.NoError(t, err)
		require.Empty(t, got.Kvs)
	})
}

// echo is a service that etcd does not have. It sends back requests and metadata, and then fails.
func echo(_ any, stream grpc.ServerStream) error {
	md, _ := metadata.FromIncomingContext(stream.Context())
	_, limited := stream.Context().Deadline()
	if !limited {
		return status.Error(codes.Internal, "the deadline was lost")
	}
	_ = stream.SetHeader(metadata.MD{"header": md["custom"]})
	stream.SetTrailer(metadata.MD{"trailer-bin": md["custom-bin"]})
	for m := new(pb.PutRequest); stream.RecvMsg(m) == nil; m = new(pb.PutRequest) {
		_ = stream.SendMsg(m)
	}
	return status.Error(codes.DataLoss, "as planned")
}

func TestAnUnknownServiceIsPassedOnWithItsMetadataAndStatus(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		l, err := embedtest.Listen()
		require.NoError(t, err)
		upstream := grpc.NewServer(grpc.UnknownServiceHandler(echo))
		go upstream.Serve(l) //nolint:errcheck // it is stopped
		t.Cleanup(upstream.Stop)
		proxy := Start(t, []string{l.Addr().String()}, serve.ProxyConfig{}, watchstream.WithStallTimeout(0))

		ctx := metadata.AppendToOutgoingContext(r.ctx, "custom", "text", "custom-bin", "\x00\xff")
		stream, err := r.dial(proxy.Endpoint).NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/future.Service/Call")
		require.NoError(t, err)
		for _, key := range []string{"one", "", "three"} {
			require.NoError(t, stream.SendMsg(&pb.PutRequest{Key: []byte(key)}))
			back := new(pb.PutRequest)
			require.NoError(t, stream.RecvMsg(back))
			require.Equal(t, key, string(back.Key))
		}
		require.NoError(t, stream.CloseSend())
		require.EqualError(t, stream.RecvMsg(new(pb.PutRequest)), status.Error(codes.DataLoss, "as planned").Error())
		header, err := stream.Header()
		require.NoError(t, err)
		require.Equal(t, []string{"text"}, header["header"])
		require.Len(t, header["content-type"], 1)
		require.Equal(t, []string{"\x00\xff"}, stream.Trailer()["trailer-bin"])
	})
}

func TestAutoSyncStaysWithAProxyThatIsAdvertised(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		const advertised = "http://127.0.0.1:23790" // it is listed, and never dialled
		for url, want := range map[string]func(string) bool{
			advertised: func(endpoint string) bool { return endpoint == advertised },
			"":         func(endpoint string) bool { return endpoint != advertised },
		} {
			r := rigOf(t, c, serve.ProxyConfig{AdvertiseURL: url})
			list, err := r.client().MemberList(r.ctx)
			require.NoError(t, err)
			require.Len(t, list.Members, 3)
			for _, m := range list.Members {
				require.Len(t, m.ClientURLs, 1)
				require.True(t, want(m.ClientURLs[0]), m.ClientURLs)
			}
		}
	})
}

func TestAShutdownWaitsForCallsInFlightUntilItsContextEnds(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.fill("/large", 1, 1000*kib)
		r.cluster.Member(0).Server().Backend().ForceCommit()
		conn := r.dial(r.proxy.Endpoint, grpc.WithStaticStreamWindowSize(64*kib))
		var snapshots [2]pb.Maintenance_SnapshotClient
		for i := range snapshots {
			var err error
			snapshots[i], err = pb.NewMaintenanceClient(conn).Snapshot(r.ctx, &pb.SnapshotRequest{})
			require.NoError(t, err)
			_, err = snapshots[i].Recv()
			require.NoError(t, err)
		}
		finish := func(snapshot pb.Maintenance_SnapshotClient) (err error) {
			for err == nil {
				_, err = snapshot.Recv()
			}
			return err
		}
		s := r.raw(r.ctx, r.proxy.Endpoint)
		s.ask(watchOf("/k"))

		ctx, cut := context.WithCancel(r.ctx)
		defer cut()
		restarted := make(chan struct{})
		go func() {
			defer close(restarted)
			r.proxy.Restart(ctx, func() {})
		}()
		_, err := s.Recv()
		require.Equal(t, codes.Unavailable, status.Code(err))
		require.ErrorIs(t, finish(snapshots[0]), io.EOF)
		cut()
		<-restarted
		require.Equal(t, codes.Unavailable, status.Code(finish(snapshots[1])))
	})
}

func TestAConnectionThatSaysNothingDoesNotHoldUpAShutdown(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		mute, err := embedtest.Dial(r.ctx, r.proxy.Endpoint)
		require.NoError(t, err)
		defer mute.Close()                  //nolint:errcheck // nothing was written
		_, err = mute.Read(make([]byte, 1)) // the proxy speaks first, so it has begun the handshake
		require.NoError(t, err)
		hangUp := time.AfterFunc(patience/6, func() { _ = mute.Close() })

		r.proxy.Restart(r.ctx, func() {})
		require.True(t, hangUp.Stop(), "the shutdown waited until the connection was closed")
	})
}

func TestACallThatALearnerRefusesGoesToAnotherMember(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		r := rigOf(t, c, serve.ProxyConfig{})
		learner, err := c.AddLearner(r.ctx)
		require.NoError(t, err)
		// Without checks, the proxy stays as it is at its start: it does not know which member is the learner.
		r.proxy = Start(t, []string{c.Endpoints()[0], learner.Endpoint()}, serve.ProxyConfig{}, watchstream.WithStallTimeout(0))
		cli := r.client()
		for answered := map[uint64]bool{}; len(answered) < 2; { // until the proxy is connected to both
			resp, err := cli.Get(r.ctx, "/k", clientv3.WithSerializable())
			require.NoError(t, err)
			answered[resp.Header.MemberId] = true
		}
		for range 2 {
			_, err = cli.Put(r.ctx, "/k", "")
			require.NoError(t, err)
		}
		for range 2 {
			_, err = cli.Grant(r.ctx, 60)
			require.NoError(t, err)
		}

		r.proxy = Start(t, []string{learner.Endpoint(), r.link(learner.Endpoint()).Endpoint()}, serve.ProxyConfig{})
		_, err = r.client().Put(r.ctx, "/k", "")
		require.ErrorContains(t, err, "not supported for learner", "there is no other member")
	})
}

func TestAURLThatClientsCannotDialIsNotAdvertised(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	cli, err := watchstream.NewClient(clientv3.Config{Endpoints: r.cluster.Endpoints(), Logger: zap.NewNop()})
	require.NoError(t, err)
	defer cli.Close() //nolint:errcheck // it reports that its context has ended
	for url, usable := range map[string]bool{
		"proxy:23790": true, "[::1]:23790": true, "https://proxy:23790/": true,
		"proxy:23790/": false, "proxy:0": false, "http://proxy:237900": false,
	} {
		proxy, err := serve.NewProxy(cli, serve.ProxyConfig{AdvertiseURL: url})
		require.Equal(t, usable, err == nil, url)
		if usable {
			proxy.Shutdown(r.ctx)
		}
	}
}

func TestADefragmentationIsAwaitedThoughItsMemberFallsSilent(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		r := rigOf(t, c, serve.ProxyConfig{})
		r.proxy = Start(t, c.Endpoints()[:1], serve.ProxyConfig{})
		cli := r.client()
		r.put("/k", "v")
		time.Sleep(2 * time.Second) // for the proxy to find its member well
		const length = 30 * time.Second
		began := time.Now()
		for _, m := range c.Members() {
			m.HoldStore()
			time.AfterFunc(length, m.Heal)
		}
		_, err := cli.Defragment(r.ctx, r.proxy.Endpoint)
		require.NoError(t, err)
		require.GreaterOrEqual(t, time.Since(began), length)
	})
}

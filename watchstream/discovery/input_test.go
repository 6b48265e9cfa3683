package discovery_test

import (
	"context"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/naming/endpoints"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/discovery"
)

// unusable returns a client that panics if a request is made with it.
func unusable(ctx context.Context) *clientv3.Client {
	cli := clientv3.NewCtxClient(ctx)
	cli.KV = struct{ clientv3.KV }{}
	cli.Lease = struct{ clientv3.Lease }{}
	cli.Watcher = struct{ clientv3.Watcher }{}
	return cli
}

func TestNewBuilderRefusesAClientThatCannotWork(t *testing.T) {
	for _, cli := range []*clientv3.Client{nil, {}} {
		_, err := discovery.NewBuilder(cli)
		require.ErrorContains(t, err, "needs a client")
	}
}

func TestATargetMustNameAService(t *testing.T) {
	builder, err := discovery.NewBuilder(unusable(t.Context()))
	require.NoError(t, err)
	for _, target := range []url.URL{{Scheme: "etcd", Path: "/"}, {Scheme: "etcd", Host: "svc"}} {
		_, err := builder.Build(resolver.Target{URL: target}, nil, resolver.BuildOptions{})
		require.ErrorContains(t, err, "etcd:///service")
		require.Equal(t, codes.InvalidArgument, status.Code(err))
	}
}

func TestRegisterNamesWhatIsWrongWithItsInput(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	cli, good := unusable(t.Context()), endpoints.Endpoint{Addr: "a:1"}
	for _, c := range []struct {
		cli      *clientv3.Client
		key      string
		endpoint endpoints.Endpoint
		ttl      time.Duration
		want     string
	}{
		{nil, "svc/a", good, time.Second, "client is nil"},
		{&clientv3.Client{}, "svc/a", good, time.Second, "no KV or Lease"},
		{unusable(ended), "svc/a", good, time.Second, "client was closed"},
		{cli, "", good, time.Second, "service/backend"},
		{cli, "svc", good, time.Second, "service/backend"},
		{cli, "/svc", good, time.Second, "service/backend"},
		{cli, "svc/a", endpoints.Endpoint{}, time.Second, "no Addr"},
		{cli, "svc/a", endpoints.Endpoint{Addr: "a:1", Metadata: func() {}}, time.Second, "Metadata"},
		{cli, "svc/a", good, 10, "at least 1s"},
		{cli, "svc/a", good, -time.Second, "at least 1s"},
	} {
		_, err := discovery.Register(t.Context(), c.cli, c.key, c.endpoint, c.ttl)
		require.ErrorContains(t, err, c.want)
	}
}

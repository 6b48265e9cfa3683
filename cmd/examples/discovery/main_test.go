package main

import (
	"context"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestMain(m *testing.M) {
	netListen = func(string, string) (net.Listener, error) { return embedtest.Listen() }
	dialOptions = []grpc.DialOption{grpc.WithContextDialer(embedtest.Dial)}
	goleak.VerifyTestMain(m)
}

const patience = 2 * time.Minute

// A process is one run of the command.
type process struct {
	lines chan string
	stop  func() error
}

func (p process) Write(line []byte) (int, error) {
	p.lines <- strings.TrimSpace(string(line))
	return len(line), nil
}

func start(t *testing.T, args ...string) process {
	ctx, cancel := context.WithCancel(t.Context())
	p, result := process{lines: make(chan string, 10_000)}, make(chan error, 1)
	p.stop = sync.OnceValue(func() error {
		cancel()
		return <-result
	})
	go func() { result <- run(ctx, args, p) }()
	t.Cleanup(func() { require.NoError(t, p.stop()) })
	return p
}

// prints waits for a line that begins with prefix, and returns the rest of it.
func (p process) prints(t *testing.T, prefix string) string {
	t.Helper()
	for timeout := time.After(patience); ; {
		select {
		case line := <-p.lines:
			if rest, ok := strings.CutPrefix(line, prefix); ok {
				return rest
			}
		case <-timeout:
			require.FailNow(t, "never printed: "+prefix)
		}
	}
}

func TestTheCallerFollowsItsBackendsThroughFaults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cluster := t.Context(), embedtest.Start(t)
		direct := "-endpoints=" + cluster.Endpoints()[0]
		link, err := cluster.Member(0).NewLink()
		require.NoError(t, err)
		a := start(t, "serve", direct)
		caller := start(t, "call", "-endpoints="+link.Endpoint())
		caller.prints(t, "answered by "+a.prints(t, "serving on "))

		// The backend is replaced while the caller is cut off, and that history is compacted.
		link.Blackhole()
		link.Drop()
		require.NoError(t, a.stop())
		b := start(t, "serve", direct)
		addr := b.prints(t, "serving on ")
		_, err = cluster.Compact(ctx)
		require.NoError(t, err)
		link.Heal()
		caller.prints(t, "answered by "+addr)

		// etcd loses all its data, and the backend registers again.
		require.NoError(t, cluster.Replace(ctx))
		records := func() int64 {
			resp, err := cluster.Client().Get(ctx, service+"/", clientv3.WithPrefix())
			require.NoError(t, err)
			return resp.Count
		}
		require.Eventually(t, func() bool { return records() == 1 }, patience, 100*time.Millisecond)

		c := start(t, "serve", direct)
		addr = c.prints(t, "serving on ")
		require.NoError(t, b.stop())
		require.EqualValues(t, 1, records())
		caller.prints(t, "answered by "+addr)
	})
}

func TestABackendStopsThoughAClientKeepsAStreamOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backend := start(t, "serve", "-endpoints="+embedtest.Start(t).Endpoints()[0])
		conn, err := grpc.NewClient(backend.prints(t, "serving on "),
			grpc.WithContextDialer(embedtest.Dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
		require.NoError(t, err)
		defer func() { _ = conn.Close() }()
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		stream, err := healthpb.NewHealthClient(conn).Watch(ctx, &healthpb.HealthCheckRequest{})
		require.NoError(t, err)
		_, err = stream.Recv()
		require.NoError(t, err)

		require.NoError(t, backend.stop())
		require.NoError(t, ctx.Err(), "the backend waited until the client gave up")
	})
}

func TestAMistakeGetsTheUsage(t *testing.T) {
	for _, args := range [][]string{nil, {"dance"}, {"call", "greeter"}} {
		require.ErrorContains(t, run(t.Context(), args, io.Discard), "usage:")
	}
}

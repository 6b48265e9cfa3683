package bench

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// BenchmarkReadInTurn leaves more unread than the default budget holds.
func BenchmarkReadInTurn(b *testing.B) {
	const watches, writes = 300, 75 // each, of 16 KiB, which is 351 MiB
	s := startServer(b)
	large := strings.Repeat("v", 16*kib)
	addTimes("300 watches hold 351 MiB unread: read them in turn", inTurn(1, []client{stock, ours}, func(who client) time.Duration {
		cli := s.dial(who, s.near)
		defer s.hangUp(cli)
		channels := make([]clientv3.WatchChan, watches)
		for i := range channels {
			channels[i] = cli.Watch(b.Context(), key(i))
		}
		last := cli.Watch(b.Context(), "/last")
		spread(watches*writes, 16, func(i int) { s.put(key(i%watches), large) })
		s.put("/last", "")
		s.read(last, 1)
		return spread(watches, 1, func(i int) { s.read(channels[i], writes) })
	}))
}

func BenchmarkWideFanOutReadInTurn(b *testing.B) {
	const twins, writes = 200_000, 10
	s := startServer(b)
	measure := func(who client) time.Duration {
		cli := s.dial(who, s.near)
		defer s.hangUp(cli)
		channels := make([]clientv3.WatchChan, twins)
		spread(twins, callers, func(i int) { channels[i] = cli.Watch(b.Context(), "/k") })
		waits := make([]time.Duration, few())
		for i := range waits {
			runtime.GC()
			waits[i] = s.worstWait(cli, func() {
				for range writes {
					s.put("/k", value)
				}
				for _, ch := range channels {
					s.read(ch, writes)
				}
			})
		}
		return median(waits)
	}
	addTimes("Ten writes to 200,000 watches, read in turn: worst wait of another", inTurn(1, []client{stock, ours}, measure))
}

// BenchmarkProxyUnreadHistory has no figure for clients that reach etcd directly, as they have no proxy.
func BenchmarkProxyUnreadHistory(b *testing.B) {
	const clients, writes = 20, 800 // of 128 KiB, which is 100 MiB
	s := startServer(b)
	large := strings.Repeat("v", 128*kib)
	spread(writes, 16, func(int) { s.put("/history", large) })
	held := map[route]string{}
	for _, r := range []route{grpcProxy, watchproxy} {
		s.through(r, func(s *server, proxy *process) {
			before := proxy.ask(b, "memory")
			ctx, hangUp := context.WithCancel(b.Context())
			defer hangUp()
			for i := range int64(clients) {
				askForHistory(ctx, b, s.near, "/history", 2+i) // each from its own revision, so that they share nothing
			}
			held[r] = fmt.Sprintf("%d MiB", (steadyMemory(b, proxy)-before)/mib)
		})
	}
	proxyTable = append(proxyTable, []string{"20 clients ask for 100 MiB each and read nothing: memory held", "", held[grpcProxy], held[watchproxy]})
}

// askForHistory opens a watch on a connection of its own, and reads only the answer to that.
func askForHistory(ctx context.Context, b *testing.B, endpoint, key string, revision int64) {
	conn, err := grpc.NewClient(endpoint, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(64*kib))
	require.NoError(b, err)
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	stream, err := pb.NewWatchClient(conn).Watch(ctx)
	require.NoError(b, err)
	create := &pb.WatchCreateRequest{Key: []byte(key), StartRevision: revision}
	require.NoError(b, stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{CreateRequest: create}}))
	_, err = stream.Recv()
	require.NoError(b, err)
}

// steadyMemory returns the memory of p once that has stayed the same for three seconds.
func steadyMemory(b *testing.B, p *process) (size int) {
	for steady := 0; steady < 3; {
		time.Sleep(time.Second)
		last := size
		size = p.ask(b, "memory")
		steady++
		if max(size-last, last-size) > mib {
			steady = 0
		}
	}
	return size
}

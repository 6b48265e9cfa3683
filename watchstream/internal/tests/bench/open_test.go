package bench

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

const keyPrefix = "/registry/objects/"

func key(i int) string { return keyPrefix + strconv.Itoa(i) }

func BenchmarkOpen(b *testing.B) {
	s := startServer(b)
	addTimes("Open 30,000, loopback", s.timeOpening(s.near, 30_000))
}

func BenchmarkOpenFar(b *testing.B) {
	s := startServer(b)
	addTimes(fmt.Sprintf("Open 2,000 at %v round trip", roundTrip), s.timeOpening(s.far, 2000))
}

func (s *server) timeOpening(endpoint string, n int) map[client]time.Duration {
	return inTurn(*rounds, []client{stock, ours, shared, bare, awaited}, func(who client) (took time.Duration) {
		cli := s.dial(who, endpoint)
		defer s.hangUp(cli)
		switch who {
		case bare:
			took = openBare(s.b, cli, n, key, func() {})
		case awaited:
			took = openAwaited(s.b, cli, n)
		default:
			took = spread(n, callers, func(i int) { cli.Watch(s.b.Context(), key(i)) })
		}
		require.Equal(s.b, map[bool]int{true: 1, false: n}[who == shared], s.tell("count"))
		return took
	})
}

// openBare sends a create for each key as fast as it can get them.
func openBare(b *testing.B, cli *clientv3.Client, n int, key func(int) string, answered func()) time.Duration {
	start := time.Now()
	stream, err := pb.NewWatchClient(cli.ActiveConnection()).Watch(cli.Ctx())
	require.NoError(b, err)
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		for i := range n {
			_ = stream.Send(&pb.WatchRequest{RequestUnion: &pb.WatchRequest_CreateRequest{ // Recv has the reason for a failure
				CreateRequest: &pb.WatchCreateRequest{Key: []byte(key(i))},
			}})
		}
	})
	for range n {
		if _, err := stream.Recv(); err != nil {
			b.Fatal(err)
		}
		answered()
	}
	return time.Since(start)
}

// openAwaited is the least that any Watcher must do. It keeps nothing of a watch.
func openAwaited(b *testing.B, cli *clientv3.Client, n int) time.Duration {
	type call struct {
		key    string
		answer sync.WaitGroup
	}
	unsent, sent := make(chan *call, callers), make(chan *call, callers)
	var calling sync.WaitGroup
	defer calling.Wait()
	calling.Go(func() {
		spread(n, callers, func(i int) {
			c := &call{key: key(i)}
			c.answer.Add(1)
			unsent <- c
			c.answer.Wait()
		})
	})
	return openBare(b, cli, n, func(int) string {
		c := <-unsent
		sent <- c
		return c.key
	}, func() { (<-sent).answer.Done() })
}

func BenchmarkReconnect(b *testing.B) {
	const n = 2000
	s := startServer(b)
	times := inTurn(*rounds, []client{stock, ours}, func(who client) time.Duration {
		cli := s.dial(who, s.far)
		defer s.hangUp(cli)
		spread(n, callers, func(i int) { s.put(key(i), "") })
		s.put("/other", "") // or the stock client would replay the last of them
		watches := make([]clientv3.WatchChan, n)
		spread(n, callers, func(i int) { watches[i] = cli.Watch(context.Background(), key(i)) })

		start := time.Now()
		s.tell("drop")
		_, err := s.store.Delete(b.Context(), keyPrefix, clientv3.WithPrefix()) // one write, and an event for each
		require.NoError(b, err)
		for _, ch := range watches {
			if resp := <-ch; len(resp.Events) != 1 || resp.Events[0].Type != clientv3.EventTypeDelete {
				b.Fatalf("got %+v", resp)
			}
		}
		return time.Since(start)
	})
	addTimes(fmt.Sprintf("Reconnect 2,000 at %v round trip", roundTrip), times)
}

// BenchmarkOutage has each watch miss a write of its own, so that there is much history too.
// etcd sends a watcher 1,000 revisions at a time, so it matters how many writes share one.
func BenchmarkOutage(b *testing.B) {
	s := startServer(b)
	measure := func(n, perRevision int) func(client) time.Duration {
		return func(who client) time.Duration {
			cli := s.dial(who, s.far)
			defer s.hangUp(cli)
			s.tell("near")
			s.put("/other", "") // or the stock client would replay the last write
			watches := make([]clientv3.WatchChan, n)
			spread(n, callers, func(i int) { watches[i] = cli.Watch(context.Background(), key(i)) })
			s.tell("blackhole")
			spread(n/perRevision, callers, func(i int) {
				puts := make([]clientv3.Op, perRevision)
				for j := range puts {
					puts[j] = clientv3.OpPut(key(i*perRevision+j), "")
				}
				_, err := s.store.Txn(b.Context()).Then(puts...).Commit()
				assert.NoError(b, err)
			})
			start := time.Now()
			s.tell("drop")
			for _, ch := range watches {
				s.read(ch, 1)
			}
			return time.Since(start)
		}
	}
	addTimes("20,000 each miss a write in an outage: all back", inTurn(1, []client{stock, ours, shared}, measure(20_000, 1)))
	for _, perRevision := range []int{1, 100} {
		times := inTurn(1, []client{ours, shared}, measure(50_000, perRevision))
		addRow(fmt.Sprintf("50,000 the same way, %d to a revision", perRevision), "", short(times[ours]), "")
		addRow("  under a shared prefix", "", short(times[shared]), "")
	}
}

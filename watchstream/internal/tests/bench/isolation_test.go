package bench

import (
	"context"
	"fmt"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// few is the number of rounds for work that takes seconds.
func few() int { return min(*rounds, 3) }

// read takes n events from ch.
func (s *server) read(ch clientv3.WatchChan, n int) {
	for n > 0 {
		resp := <-ch
		if len(resp.Events) == 0 {
			s.b.Errorf("got %+v with the error %v", resp, resp.Err())
			return
		}
		n -= len(resp.Events)
	}
}

// worstWait writes to a watch of its own for as long as work runs, and returns the longest
// time from before a write to its event.
func (s *server) worstWait(cli *clientv3.Client, work func()) (worst time.Duration) {
	ctx, cancel := context.WithCancel(s.b.Context())
	defer cancel()
	other := cli.Watch(ctx, "/other")
	var done atomic.Bool
	go func() {
		work()
		done.Store(true)
	}()
	for !done.Load() {
		start := time.Now()
		s.put("/other", "")
		s.read(other, 1)
		worst = max(worst, time.Since(start))
		time.Sleep(2 * time.Millisecond)
	}
	return worst
}

func BenchmarkReplay(b *testing.B) {
	const events = 3000 // of 32 KiB, which is 94 MiB
	s := startServer(b)
	large := strings.Repeat("v", 32*kib)
	spread(events, 16, func(int) { s.put("/history", large) })
	s.tell("rate 25000000")
	addTimes("Replay 94 MiB at 25 MB/s: worst wait of a live watch", inTurn(few(), []client{stock, ours}, func(who client) time.Duration {
		cli := s.dial(who, s.far)
		defer s.hangUp(cli)
		return s.worstWait(cli, func() { s.read(cli.Watch(b.Context(), "/history", clientv3.WithRev(1)), events) })
	}))
}

func BenchmarkSmallEvents(b *testing.B) {
	const txns, puts = 800, 100
	s := startServer(b)
	ops := make([]clientv3.Op, puts)
	for i := range ops {
		ops[i] = clientv3.OpPut(key(i), "0123456789")
	}
	reading := make(map[client][]time.Duration)
	waits := inTurn(few(), []client{stock, ours}, func(who client) time.Duration {
		cli := s.dial(who, s.near, watchstream.WithBacklogBudget(mib))
		defer s.hangUp(cli)
		unread := cli.Watch(b.Context(), keyPrefix, clientv3.WithPrefix())
		for range txns {
			_, err := s.store.Txn(b.Context()).Then(ops...).Commit()
			require.NoError(b, err)
		}
		return s.worstWait(cli, func() {
			reading[who] = append(reading[who], spread(1, 1, func(int) { s.read(unread, txns*puts) }))
		})
	})
	addRow("Read 80,000 small events left unread, budget 1 MiB", short(median(reading[stock])), short(median(reading[ours])), "")
	addRow("  worst wait of another watch", short(waits[stock]), short(waits[ours]), "")
}

func BenchmarkWideFanOut(b *testing.B) {
	const twins = 200_000
	s := startServer(b)
	measure := func(who client) time.Duration {
		var consumers, delivered sync.WaitGroup
		defer consumers.Wait()
		cli := s.dial(who, s.near)
		defer s.hangUp(cli)
		spread(twins, callers, func(int) {
			ch := cli.Watch(b.Context(), "/k")
			consumers.Go(func() {
				for resp := range ch {
					delivered.Add(-len(resp.Events))
				}
			})
		})
		waits := make([]time.Duration, 5)
		for i := range waits {
			runtime.GC()
			delivered.Add(twins)
			waits[i] = s.worstWait(cli, func() {
				s.put("/k", value)
				delivered.Wait()
			})
		}
		return median(waits)
	}
	addTimes("One write to 200,000 watches: worst wait of another", inTurn(1, []client{stock, ours}, measure))
}

func BenchmarkUnreadTwins(b *testing.B) {
	const twins, writes = 5000, 1000
	s := startServer(b)
	for _, how := range []string{"miss", "leave unread"} {
		held := inTurn(1, []client{stock, ours}, func(who client) int {
			cli := s.dial(who, s.far, watchstream.WithBacklogBudget(16*mib))
			defer s.hangUp(cli)
			watches := make([]clientv3.WatchChan, twins)
			s.put("/other", "")
			spread(twins, callers, func(i int) { watches[i] = cli.Watch(b.Context(), "/k") })
			last := cli.Watch(b.Context(), "/k")
			before := memory()
			if how == "miss" {
				s.tell("blackhole")
			}
			spread(writes, 1, func(int) { s.put("/k", "0123456789") })
			if how == "miss" {
				s.tell("drop")
			}
			s.read(last, writes)
			size := settledMemory() - before
			spread(twins, callers, func(i int) { s.read(watches[i], writes) })
			return size
		})
		addRow(fmt.Sprintf("5,000 watches of one key %s 1,000 writes, budget 16 MiB", how),
			fmt.Sprintf("%d MiB", held[stock]/mib), fmt.Sprintf("%d MiB", held[ours]/mib), fmt.Sprintf("%.0fx less", float64(held[stock])/float64(held[ours])))
	}
}

// settledMemory waits for memory to stop growing.
func settledMemory() int {
	for last := memory(); ; {
		time.Sleep(time.Second)
		size := memory()
		if size < last+mib {
			return size
		}
		last = size
	}
}

func BenchmarkSlowReaders(b *testing.B) {
	const readers = 600
	s := startServer(b)
	large := strings.Repeat("v", 4*kib)
	addTimes("600 slow readers, budget 256 KiB: worst wait for progress", inTurn(1, []client{stock, ours}, func(who client) (worst time.Duration) {
		var others sync.WaitGroup
		defer others.Wait()
		cli := s.dial(who, s.near, watchstream.WithBacklogBudget(256*kib))
		defer s.hangUp(cli)
		ctx, stop := context.WithTimeout(b.Context(), 15*time.Second)
		defer stop()
		idle := cli.Watch(b.Context(), "/idle")
		for i := range readers {
			ch := cli.Watch(b.Context(), "/k", clientv3.WithRange(fmt.Sprint("/k/", i)))
			others.Go(func() {
				for range ch {
					if ctx.Err() == nil {
						time.Sleep(time.Duration(100+i) * time.Millisecond)
					}
				}
			})
		}
		others.Go(func() {
			for ticks := time.Tick(25 * time.Millisecond); ctx.Err() == nil; <-ticks {
				s.put("/k", large)
			}
		})
		for ; ctx.Err() == nil; time.Sleep(300 * time.Millisecond) {
			start := time.Now()
			for len(idle) == 0 && time.Since(start) < hang { // etcd drops some requests, and the stock client does not ask again
				require.NoError(b, cli.RequestProgress(b.Context()))
				for asked := time.Now(); len(idle) == 0 && time.Since(asked) < 250*time.Millisecond; {
					time.Sleep(time.Millisecond)
				}
			}
			worst = max(worst, time.Since(start))
			for len(idle) > 0 {
				<-idle
			}
		}
		return worst
	}))
}

type countedConn struct {
	net.Conn
	received *atomic.Int64
}

func (c countedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.received.Add(int64(n))
	return n, err
}

// BenchmarkPauses has ten readers of a key each stop and go while 62 MiB are written.
func BenchmarkPauses(b *testing.B) {
	const readers, writes = 10, 400 // each, of 16 KiB
	s := startServer(b)
	large := strings.Repeat("v", 16*kib)
	var received atomic.Int64
	s.dialOptions = []grpc.DialOption{grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		return countedConn{conn, &received}, err
	})}
	cells := inTurn(1, []client{stock, ours}, func(who client) string {
		cli := s.dial(who, s.near, watchstream.WithBacklogBudget(256*kib))
		defer s.hangUp(cli)
		cli.Watch(b.Context(), "/keeps-the-stream")
		received.Store(0)
		pending := s.tell("pending")
		var reading sync.WaitGroup
		for i := range readers {
			ch := cli.Watch(b.Context(), key(i))
			reading.Go(func() {
				for left, goOn := writes, time.Now(); left > 0; left -= len((<-ch).Events) {
					if time.Since(goOn) > 200*time.Millisecond {
						time.Sleep(300 * time.Millisecond)
						goOn = time.Now()
					}
				}
			})
		}
		for n, ticks := 0, time.Tick(4*time.Millisecond); n < readers*writes; n++ {
			s.put(key(n%readers), large)
			<-ticks
		}
		reading.Wait()
		time.Sleep(time.Second) // for the last sweeps
		cell := fmt.Sprintf("%d MiB, %d events left", received.Load()/mib, s.tell("pending")-pending)
		if w, ok := cli.Watcher.(*watchstream.Watcher); ok {
			cell += fmt.Sprintf(", %d pauses", w.Stats().Pauses)
		}
		return cell
	})
	addRow("Readers stop and go through 62 MiB: received, and left on the server", cells[stock], cells[ours], "")
}

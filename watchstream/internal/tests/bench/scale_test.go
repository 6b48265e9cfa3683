package bench

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream"
)

// hang is how long a delay must last to be called one.
const hang = 10 * time.Second

// memory returns the live heap and the stacks.
func memory() int {
	runtime.GC()
	runtime.GC() // the first only moves pooled buffers to the victim cache
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int(m.HeapAlloc + m.StackInuse)
}

// BenchmarkIdle counts everything that a watch keeps alive, its key and its context too.
func BenchmarkIdle(b *testing.B) {
	const n = 20_000
	s := startServer(b)
	goroutines := make(map[client]float64)
	sizes := inTurn(few(), []client{stock, ours, shared}, func(who client) int {
		cancels := make([]context.CancelFunc, n)
		cli := s.dial(who, s.near)
		defer s.hangUp(cli)
		before, running := memory(), runtime.NumGoroutine()
		spread(n, callers, func(i int) {
			var ctx context.Context
			ctx, cancels[i] = context.WithCancel(context.Background())
			cli.Watch(ctx, key(i))
		})
		defer runtime.KeepAlive(cancels)
		size := (memory() - before) / n
		goroutines[who] = float64(runtime.NumGoroutine()-running) / n
		return size
	})
	cell := func(who client) string { return fmt.Sprintf("%d B, %.0f goroutine", sizes[who], goroutines[who]) }
	addRow("An idle watch with its own context", cell(stock), cell(ours), fmt.Sprintf("%.2fx less", float64(sizes[stock])/float64(sizes[ours])))
	addRow("  under a shared prefix", "", cell(shared), fmt.Sprintf("%.2fx less", float64(sizes[stock])/float64(sizes[shared])))
	own := contextSize(n)
	addRow("  beyond the caller's context", bytes(sizes[stock]-own), bytes(sizes[ours]-own),
		fmt.Sprintf("%.2fx less", float64(sizes[stock]-own)/float64(sizes[ours]-own)))
}

// contextSize returns the memory of a context that can be cancelled, with its Done channel.
func contextSize(n int) int {
	cancels := make([]context.CancelFunc, n)
	defer runtime.KeepAlive(cancels)
	before := memory()
	for i := range cancels {
		var ctx context.Context
		ctx, cancels[i] = context.WithCancel(context.Background())
		ctx.Done()
	}
	return (memory() - before) / n
}

func BenchmarkKill(b *testing.B) {
	s := startServer(b)
	for _, contexts := range []string{"one context", "a context each"} {
		measure := func(who client) time.Duration { return s.killDelay(who, 100_000, contexts != "one context") }
		delays := inTurn(*rounds, []client{ours}, measure)
		stockDelay := "hangs"
		if d := measure(stock); d < hang { // once, as it is slow to open them
			stockDelay = short(d)
		}
		addRow("Kill 100,000 on "+contexts+": worst delay", stockDelay, short(delays[ours]), "")
	}
	delays := inTurn(few(), []client{shared}, func(who client) time.Duration { return s.killDelay(who, 1_000_000, false) })
	addRow("Kill 1,000,000 under a shared prefix: worst delay", "", short(delays[shared]), "")
}

// killDelay cancels n watches that each have a consumer. From then until the server is
// clean, it writes to a surviving watch and opens new ones, and returns the worst wait.
func (s *server) killDelay(who client, n int, ownContexts bool) time.Duration {
	var others sync.WaitGroup
	defer others.Wait()
	cli := s.dial(who, s.near)
	defer s.hangUp(cli)
	survivor := cli.Watch(context.Background(), "/survivor")
	if who == shared {
		cli.Watch(context.Background(), keyPrefix+"survivor")
	}
	common, kill := context.WithCancel(context.Background())
	cancels := []context.CancelFunc{kill}
	if ownContexts {
		cancels = append(make([]context.CancelFunc, n), kill)
	}
	spread(n, callers, func(i int) {
		ctx := common
		if ownContexts {
			ctx, cancels[i] = context.WithCancel(context.Background())
		}
		ch := cli.Watch(ctx, key(i))
		others.Go(func() { <-ch })
	})
	runtime.GC()

	probing, stop := context.WithTimeout(context.Background(), hang+time.Second)
	defer stop()
	worst := make(chan time.Duration)
	probe := func(once func()) {
		var longest time.Duration
		for probing.Err() == nil {
			start := time.Now()
			once()
			longest = max(longest, time.Since(start))
		}
		worst <- longest
	}
	go probe(func() {
		s.put("/survivor", "")
		select {
		case <-survivor:
		case <-probing.Done():
		}
	})
	go probe(func() {
		ctx, cancel := context.WithCancel(probing)
		defer cancel()
		cli.Watch(ctx, "/new")
	})
	for _, cancel := range cancels {
		cancel()
	}
	for w, _ := cli.Watcher.(*watchstream.Watcher); who == shared && w.Stats().Watches > 3; { // the server has no part in it
		time.Sleep(5 * time.Millisecond)
	}
	if !s.awaitWatchers(map[bool]int{true: 3, false: 2}[who == shared], hang+time.Second) {
		<-probing.Done()
	}
	stop()
	return max(<-worst, <-worst)
}

func BenchmarkMillion(b *testing.B) {
	s := startServer(b)
	small, large := s.openAndKill(100_000), s.openAndKill(1_000_000)
	addRow("Open and kill 100,000: per watch", "", small.String(), "")
	addRow("Open and kill 1,000,000: per watch", "", large.String(), fmt.Sprintf("%.2fx the time, %.2fx the memory",
		float64(large.time)/float64(small.time), float64(large.bytes)/float64(small.bytes)))
	addRow("Still held after the 1,000,000", "", fmt.Sprintf("%d KiB", large.kept>>10), "")
}

type scaled struct {
	time        time.Duration // per watch
	bytes, kept int           // per watch while they are open, and in all afterwards
}

func (s scaled) String() string { return fmt.Sprintf("%s, %d B", short(s.time), s.bytes) }

// openAndKill keeps one watch, so that the stream stays and every cancel must be sent.
func (s *server) openAndKill(n int) scaled {
	var times []time.Duration
	var sizes, kept []int
	for range min(*rounds, 3) {
		cli := s.dial(ours, s.near)
		cli.Watch(context.Background(), "/survivor", clientv3.WithPrefix())
		ctx, kill := context.WithCancel(context.Background())
		before := memory()
		took := spread(n, callers, func(i int) { cli.Watch(ctx, key(i)) })
		require.Equal(s.b, n+1, s.tell("count"))
		sizes = append(sizes, (memory()-before)/n)
		start := time.Now()
		kill()
		require.True(s.b, s.awaitWatchers(1, 2*time.Minute))
		times = append(times, (took+time.Since(start))/time.Duration(n))
		kept = append(kept, max(0, memory()-before))
		s.hangUp(cli)
	}
	return scaled{median(times), median(sizes), median(kept)}
}

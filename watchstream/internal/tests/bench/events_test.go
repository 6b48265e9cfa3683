package bench

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

var value = strings.Repeat("v", 256)

func BenchmarkFanOut(b *testing.B) {
	const twins, writes = 5000, 100
	s := startServer(b)
	times := inTurn(*rounds, []client{stock, ours, sends}, func(who client) time.Duration {
		if who == sends {
			return bareSends(twins, writes)
		}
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
		return spread(writes, 1, func(int) {
			delivered.Add(twins)
			s.put("/k", value)
			delivered.Wait()
		})
	})
	addTimes("100 writes to 5,000 watches of one key", times)
}

// bareSends is the limit for a fan-out: every core sends its share of the goroutines a response
// that is already made.
func bareSends(goroutines, writes int) time.Duration {
	var consumers, delivered sync.WaitGroup
	defer consumers.Wait()
	channels := make([]chan clientv3.WatchResponse, goroutines)
	for i := range channels {
		channels[i] = make(chan clientv3.WatchResponse, 1)
		defer close(channels[i])
		consumers.Go(func() {
			for range channels[i] {
				delivered.Done()
			}
		})
	}
	cores := runtime.GOMAXPROCS(0)
	return spread(writes, 1, func(int) {
		delivered.Add(goroutines)
		spread(cores, cores, func(core int) {
			for _, ch := range channels[core*goroutines/cores : (core+1)*goroutines/cores] {
				ch <- clientv3.WatchResponse{}
			}
		})
		delivered.Wait()
	})
}

// oneWatch measures short spells, many times, since the two clients are close and the
// machine's speed drifts.
func (s *server) oneWatch(measure func(clientv3.WatchChan) time.Duration) map[client]time.Duration {
	return inTurn(*rounds*9, []client{stock, ours}, func(who client) time.Duration {
		cli := s.dial(who, s.near)
		defer s.hangUp(cli)
		return measure(cli.Watch(s.b.Context(), "/k"))
	})
}

func BenchmarkLatency(b *testing.B) {
	s := startServer(b)
	addTimes("One watch: write to event", s.oneWatch(func(ch clientv3.WatchChan) time.Duration {
		arrivals := make(chan time.Time, 1)
		go func() {
			for range ch {
				arrivals <- time.Now()
			}
		}()
		latencies := make([]time.Duration, 300)
		for i := range latencies {
			start := time.Now()
			s.put("/k", value)
			latencies[i] = (<-arrivals).Sub(start)
		}
		return median(latencies)
	}))
}

func BenchmarkThroughput(b *testing.B) {
	const events, writers = 3000, 64
	s := startServer(b)
	times := s.oneWatch(func(ch clientv3.WatchChan) time.Duration {
		var writing sync.WaitGroup
		defer writing.Wait()
		start := time.Now()
		writing.Go(func() { spread(events, writers, func(int) { s.put("/k", value) }) })
		for n := 0; n < events; {
			resp := <-ch
			if len(resp.Events) == 0 {
				b.Fatalf("got %+v", resp)
			}
			n += len(resp.Events)
		}
		return time.Since(start)
	})
	rate := func(who client) string { return fmt.Sprintf("%.0f", events/times[who].Seconds()) }
	addRow("One watch: events per second", rate(stock), rate(ours), fmt.Sprintf("%.2fx as many", float64(times[stock])/float64(times[ours])))
}

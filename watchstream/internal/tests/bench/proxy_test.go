package bench

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// samples has the values of one row of the proxies' table.
type samples[T cmp.Ordered] map[route][]T

func (s samples[T]) add(r route, value T) { s[r] = append(s[r], value) }

func (s samples[T]) addRow(work string, format func(T) string) {
	row := []string{work}
	for _, r := range columns {
		if row = append(row, ""); len(s[r]) > 0 {
			row[len(row)-1] = format(median(s[r]))
		}
	}
	proxyTable = append(proxyTable, row)
}

func bytes(n int) string { return strconv.Itoa(n) + " B" }

func orHang(d time.Duration) string {
	if d >= hang {
		return "hangs"
	}
	return short(d)
}

// eachRoute measures the routes in turn, n times, each time with a new proxy.
func (s *server) eachRoute(routes []route, n int, measure func(r route, s *server, proxy *process)) {
	for range n {
		for _, r := range routes {
			s.through(r, func(s *server, proxy *process) { measure(r, s, proxy) })
		}
	}
}

func BenchmarkProxyFanOut(b *testing.B) { proxyFanOut(b, 200, 1000, *rounds) }

func BenchmarkProxyFleet(b *testing.B) { proxyFanOut(b, 2000, 100, 1) }

func proxyFanOut(b *testing.B, clients, writes, rounds int) {
	const keys = 100
	s := startServer(b)
	times, cpu := samples[time.Duration]{}, samples[time.Duration]{}
	watchers, perClient, perWatch := samples[int]{}, samples[int]{}, samples[int]{}
	s.eachRoute(routes, rounds, func(r route, s *server, proxy *process) {
		ask := func(command string) int {
			if proxy == nil {
				return 0
			}
			return proxy.ask(b, command)
		}
		var consumers, delivered sync.WaitGroup
		var ended atomic.Bool
		ctx, cancel := context.WithTimeout(b.Context(), 5*time.Minute) // a lost event would be awaited for ever
		defer cancel()
		fleet := make([]*clientv3.Client, clients)
		watch := func(client, k int) {
			ch := fleet[client].Watch(ctx, key(k))
			delivered.Add(1)
			consumers.Go(func() {
				defer delivered.Done()
				for n := 0; n < writes/keys; {
					resp := <-ch
					if n += len(resp.Events); len(resp.Events) == 0 {
						ended.Store(true)
						return
					}
				}
			})
		}
		empty := ask("memory")
		spread(clients, 32, func(i int) { fleet[i] = s.dial(stock, s.near); watch(i, 0) })
		connected := ask("memory")
		spread(clients*(keys-1), 32, func(i int) { watch(i%clients, 1+i/clients) })
		watching := ask("memory")
		watchers.add(r, s.tell("count"))

		start, spent := time.Now(), ask("cpu")
		spread(writes, 1, func(i int) { s.put(key(i%keys), value) })
		delivered.Wait()
		took := time.Since(start)
		if ended.Load() {
			require.Equal(b, grpcProxy, r, "a watch ended")
			took = math.MaxInt64
		}
		times.add(r, took)
		if proxy != nil {
			cpu.add(r, time.Duration(ask("cpu")-spent)*time.Microsecond/time.Duration(clients*writes))
			perClient.add(r, (connected-empty)/clients)
			perWatch.add(r, (watching-connected)/clients/(keys-1))
		}
		spread(clients, 32, func(i int) { _ = fleet[i].Close() })
		consumers.Wait()
	})
	times.addRow(fmt.Sprintf("%d clients watch the same %d keys; %d writes", clients, keys, writes), func(d time.Duration) string {
		return map[bool]string{false: short(d), true: "watches end"}[d == math.MaxInt64]
	})
	watchers.addRow("  watchers on etcd", strconv.Itoa)
	cpu.addRow("  the proxy's CPU per event", short)
	perClient.addRow("  its memory per client", bytes)
	perWatch.addRow("  its memory per further watch", bytes)
}

func BenchmarkProxyLatency(b *testing.B) {
	s := startServer(b)
	event, read, open := samples[time.Duration]{}, samples[time.Duration]{}, samples[time.Duration]{}
	s.eachRoute(columns, 3**rounds, func(r route, s *server, _ *process) {
		cli := s.dial(stock, s.near)
		defer s.hangUp(cli)
		ch, arrivals := cli.Watch(b.Context(), "/k"), make(chan time.Time, 1)
		go func() {
			for range ch {
				arrivals <- time.Now()
			}
		}()
		for i := range 300 {
			start := time.Now()
			s.put("/k", value)
			event.add(r, (<-arrivals).Sub(start))
			read.add(r, spread(1, 1, func(int) { _, err := cli.Get(b.Context(), "/k"); assert.NoError(b, err) }))
			open.add(r, spread(1, 1, func(int) { cli.Watch(b.Context(), key(i)) }))
		}
	})
	event.addRow("One watch: write to event", short)
	read.addRow("One read", short)
	open.addRow("Open one watch", short)
}

// BenchmarkProxyHop measures what a hop costs its own process, which other work on the machine barely changes.
func BenchmarkProxyHop(b *testing.B) {
	const n = 3000
	s := startServer(b)
	read, event := samples[time.Duration]{}, samples[time.Duration]{}
	s.eachRoute([]route{grpcProxy, watchproxy, relay}, *rounds, func(r route, s *server, proxy *process) {
		cli := s.dial(stock, s.near)
		defer s.hangUp(cli)
		cpuOfOne := func(do func(int)) time.Duration {
			before := proxy.ask(b, "cpu")
			spread(n, 1, do)
			return time.Duration(proxy.ask(b, "cpu")-before) * time.Microsecond / n
		}
		ch := cli.Watch(b.Context(), "/k")
		event.add(r, cpuOfOne(func(int) {
			s.put("/k", value)
			assert.Len(b, (<-ch).Events, 1)
		}))
		read.add(r, cpuOfOne(func(int) {
			_, err := cli.Get(b.Context(), "/k")
			assert.NoError(b, err)
		}))
	})
	event.addRow("The hop's CPU for one event", short)
	read.addRow("The hop's CPU for one read", short)
}

// BenchmarkProxyLargeDelete watches as kube-apiserver does: a stream for each prefix, with previous values.
func BenchmarkProxyLargeDelete(b *testing.B) {
	const values, perTxn = 50_000, 100
	s := startServer(b)
	delays, large := samples[time.Duration]{}, strings.Repeat("v", 2048)
	s.eachRoute([]route{direct, watchproxy}, 1, func(r route, s *server, _ *process) {
		spread(values/perTxn, 4, func(txn int) {
			puts := make([]clientv3.Op, perTxn)
			for i := range puts {
				puts[i] = clientv3.OpPut(fmt.Sprint("/pods/", txn*perTxn+i), large)
			}
			_, err := s.store.Txn(b.Context()).Then(puts...).Commit()
			assert.NoError(b, err)
		})
		podClient, nodeClient := s.dial(stock, s.near), s.dial(stock, s.near)
		pods := podClient.Watch(b.Context(), "/pods/", clientv3.WithPrefix(), clientv3.WithPrevKV())
		nodes := nodeClient.Watch(b.Context(), "/nodes/", clientv3.WithPrefix(), clientv3.WithPrevKV())
		_, err := s.store.Delete(b.Context(), "/pods/", clientv3.WithPrefix())
		require.NoError(b, err)
		var worst time.Duration
		for ; len(pods) == 0; time.Sleep(5 * time.Millisecond) {
			start := time.Now()
			require.NoError(b, nodeClient.RequestProgress(b.Context()))
			<-nodes
			worst = max(worst, time.Since(start))
		}
		require.Len(b, (<-pods).Events, values)
		delays.add(r, worst)
		require.NoError(b, podClient.Close())
		s.hangUp(nodeClient)
	})
	delays.addRow("Delete 50,000 values of 2 KB: worst progress of another prefix", short)
}

func BenchmarkProxyKill(b *testing.B) {
	s := startServer(b)
	delays := samples[time.Duration]{}
	s.eachRoute(routes, 1, func(r route, s *server, _ *process) { delays.add(r, s.killDelay(stock, 60_000, false)) })
	delays.addRow("Cancel 60,000 at once: worst delay to another", orHang)
}

// BenchmarkProxyPartition has everything in one process, as it measures no work.
func BenchmarkProxyPartition(b *testing.B) {
	delays := samples[time.Duration]{}
	for range *rounds {
		c, err := embedtest.New(embedtest.WithMembers(3))
		require.NoError(b, err)
		ctx, cancel := context.WithTimeout(b.Context(), hang)
		cli, err := c.NewClient(embedtest.Via(proxy.Start(b, c.Endpoints(), serve.ProxyConfig{}).Endpoint))
		require.NoError(b, err)
		ch := cli.Watch(ctx, "/k", clientv3.WithCreatedNotify())
		serving := (<-ch).Header.MemberId
		var store *clientv3.Client
		for _, m := range c.Members() {
			if m.ID() == serving {
				m.Partition()
			} else if store, err = c.NewClient(embedtest.Via(m.Endpoint())); err != nil {
				b.Fatal(err)
			}
		}
		start := time.Now()
		for err = context.Canceled; err != nil && ctx.Err() == nil; { // there may be an election
			attempt, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
			_, err = store.Put(attempt, "/k", "")
			cancel()
		}
		<-ch
		delays.add(watchproxy, time.Since(start))
		cancel()
		require.NoError(b, c.Close())
	}
	delays.addRow("The serving member is partitioned: next event", orHang)
}

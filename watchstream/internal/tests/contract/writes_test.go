package contract

import (
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

// A write that a client gives up on may still be applied later. The stock client never gives up by
// itself, and these tests show that we do not either.

// throughOurProxy stands for a stock client whose only endpoint is our proxy.
const throughOurProxy maker = "stock through watchproxy"

var everyWayIn = []maker{byStock, byNew, byNewClient, throughOurProxy}

// clientOfAll returns a client whose calls are spread over all the members, by way of ls.
func clientOfAll(t *testing.T, m maker, c *embedtest.Cluster, ls links) *clientv3.Client {
	t.Helper()
	cfg := configOf(c, ls.option)
	if m == throughOurProxy {
		m, cfg.Endpoints = byStock, []string{proxy.Start(t, cfg.Endpoints, serve.ProxyConfig{}).Endpoint}
	}
	cli := m.client(t, cfg)
	cli.Watch(t.Context(), "/watched") // without which New checks nothing
	answered := make(map[uint64]bool)
	eventually(t, "every member to be in use", func() bool {
		resp, err := cli.Get(bounded(t), "/k")
		require.NoError(t, err)
		answered[resp.Header.MemberId] = true
		return len(answered) == len(ls)
	})
	return cli
}

// aFollower returns the index of a member that does not lead.
func aFollower(t *testing.T, c *embedtest.Cluster) int {
	t.Helper()
	leader, err := c.Leader(bounded(t))
	require.NoError(t, err)
	return slices.IndexFunc(c.Members(), func(m *embedtest.Member) bool { return m != leader })
}

func TestLongWritesToAFollowerThatStopsForAWhileSucceedInOrder(t *testing.T) {
	t.Parallel()
	const writers, values, stop = 40, 3, 4 * time.Second
	eachCase(t, everyWayIn, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		ls := linksTo(t, c, 3)
		cli, follower := clientOfAll(t, m, c, ls), aFollower(t, c)
		start := put(t, c.Client(), "/start", "")

		ls[follower].Blackhole()
		c.Member(follower).Partition()
		ctx := bounded(t)
		var failures, finished atomic.Int64
		var writing sync.WaitGroup
		for i := range writers {
			writing.Go(func() {
				defer finished.Add(1)
				for value := 0; value < values && ctx.Err() == nil; {
					if _, err := cli.Put(ctx, fmt.Sprint("/w/", i), strconv.Itoa(value)); err != nil {
						failures.Add(1)
						time.Sleep(10 * time.Millisecond)
						continue
					}
					value++
				}
			})
		}
		time.Sleep(stop)
		assert.Less(t, finished.Load(), int64(writers), "no write was waiting for the follower")
		c.Member(follower).Heal()
		ls[follower].Heal()
		writing.Wait()
		assert.Zero(t, failures.Load(), "writes failed")

		time.Sleep(quietSpell) // in which a write that was given up would land
		last := put(t, c.Client(), "/w/end", "")
		landed := make(map[string][]string)
		history := c.Client().Watch(t.Context(), "/w/", clientv3.WithPrefix(), clientv3.WithRev(start))
		for _, ev := range events(t, history, int(last-start)) {
			landed[string(ev.Kv.Key)] = append(landed[string(ev.Kv.Key)], string(ev.Kv.Value))
		}
		for i := range writers {
			require.Equal(t, []string{"0", "1", "2"}, landed[fmt.Sprint("/w/", i)], "the values of writer %d", i)
		}
	})
}

func TestLongLocksAreTakenWhileAFollowerIsDefragmented(t *testing.T) {
	t.Parallel()
	const names, defragmentation = 6, 6 * time.Second
	eachCase(t, everyWayIn, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		cli := clientOfAll(t, m, c, linksTo(t, c, 3))
		session, follower := renewedSession(t, cli, 60), c.Member(aFollower(t, c))

		follower.HoldStore()
		ctx := bounded(t)
		var name atomic.Int64
		locks := inBackground(names, func() error {
			return concurrency.NewMutex(session, fmt.Sprint("/lock/", name.Add(1))).Lock(ctx)
		})
		time.Sleep(defragmentation)
		follower.Heal()
		requireAllSucceed(t, locks)

		held, err := cli.Get(ctx, "/lock/", clientv3.WithPrefix(), clientv3.WithCountOnly())
		require.NoError(t, err)
		require.Equal(t, int64(names), held.Count)
	})
}

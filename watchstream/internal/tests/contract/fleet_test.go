package contract

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// costlyLogins undoes embedtest's cheap hashing.
var costlyLogins = embedtest.WithConfig(func(cfg *embed.Config) { cfg.BcryptCost = embed.NewConfig().BcryptCost })

// A bill is what it took to get some job done.
type bill struct {
	logins int
	took   time.Duration
}

// besideStock does a job with each kind of client in turn, and has ours judged by stock's bill.
// It runs in real time, because logins cost CPU, which is free in a bubble.
func besideStock(t *testing.T, job func(*testing.T, maker) bill, judge func(t *testing.T, ours, stock bill)) {
	var stock bill
	for _, m := range []maker{byStock, byNew, byNewClient} {
		t.Run(string(m), func(t *testing.T) {
			b := job(t, m)
			t.Logf("%d logins in %v", b.logins, b.took.Round(10*time.Millisecond))
			if m == byStock {
				stock = b
			}
			judge(t, b, stock)
		})
	}
}

// smallFleetSize is too few clients for their logins to overload a member.
const smallFleetSize = 10

// dropFleet is the job of bringing back n clients that have lost their connections.
func dropFleet(c *embedtest.Cluster, n int) func(*testing.T, maker) bill {
	return func(t *testing.T, m maker) bill {
		var sent meter
		link := linksTo(t, c, 1)
		cfg := configOf(c, link.option, sent.option)
		watches := make([]clientv3.WatchChan, n)
		for i := range watches {
			watches[i] = m.client(t, cfg).Watch(t.Context(), "/k")
		}
		reachAll := func() {
			rev := put(t, c.Client(), "/k", "")
			for _, ch := range watches {
				if m == byStock && n > smallFleetSize { // its watch ends if a login times out, which can only shorten its time
					await(t, ch)
					continue
				}
				expect(t, ch, rev)
			}
		}
		reachAll()

		sent.reset()
		began := time.Now()
		link[0].Drop()
		reachAll()
		return bill{sent.count("Authenticate"), time.Since(began)}
	}
}

func TestADroppedFleetComesBackWithFewLogins(t *testing.T) {
	t.Parallel()
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		job := dropFleet(embedtest.Start(t, embedtest.WithAuth()), smallFleetSize)
		require.LessOrEqual(t, job(t, m).logins, 2*smallFleetSize)
	})
}

func TestSoakADroppedFleetOf200(t *testing.T) {
	onlyInSoak(t)
	const n = 200
	besideStock(t, dropFleet(embedtest.Start(t, embedtest.WithAuth(), costlyLogins), n), func(t *testing.T, ours, stock bill) {
		require.LessOrEqual(t, ours.logins, 2*n)
		require.LessOrEqual(t, ours.took, stock.took*3/2)
	})
}

// startInformers is the job of getting a client with n informers to where each has had an event.
func startInformers(c *embedtest.Cluster, n int) func(*testing.T, maker) bill {
	return func(t *testing.T, m maker) bill {
		var sent meter
		began := time.Now()
		cli := m.client(t, configOf(c, sent.option))
		prefix := fmt.Sprint("/", m, "/")
		informers := make([]*informer.Informer, n)
		for i := range informers {
			inf, err := informer.New(t.Context(), cli, prefix)
			require.NoError(t, err)
			t.Cleanup(inf.Stop)
			informers[i] = inf
		}
		for _, inf := range informers {
			require.NoError(t, inf.WaitSynced(bounded(t)))
		}
		rev := put(t, c.Client(), prefix+"k", "")
		for _, inf := range informers {
			eventually(t, "the event", func() bool { // a read that waited would open a stream of its own
				snapshot, err := inf.Snapshot(t.Context(), informer.Stale())
				return err == nil && snapshot.Revision() >= rev
			})
		}
		return bill{sent.count("Authenticate"), time.Since(began)}
	}
}

func TestInformersCostNoMoreLoginsThanOnStock(t *testing.T) {
	t.Parallel()
	const n = 20
	eachCase(t, stockAndOurs, func(t *testing.T, m maker) {
		job := startInformers(embedtest.Start(t, embedtest.WithAuth()), n)
		require.LessOrEqual(t, job(t, m).logins, n+1)
	})
}

func TestSoak200Informers(t *testing.T) {
	onlyInSoak(t)
	besideStock(t, startInformers(embedtest.Start(t, embedtest.WithAuth(), costlyLogins), 200), func(t *testing.T, ours, stock bill) {
		require.LessOrEqual(t, ours.logins, stock.logins)
		require.LessOrEqual(t, ours.took, stock.took*5/4) // two runs of stock differ by as much
	})
}

// smallFleet returns clients of both kinds, and a watch of /k on each.
func smallFleet(t *testing.T, cfg clientv3.Config) map[*clientv3.Client]clientv3.WatchChan {
	fleet := make(map[*clientv3.Client]clientv3.WatchChan)
	for _, m := range []maker{byNew, byNew, byNew, byNewClient, byNewClient, byNewClient} {
		cli := m.client(t, cfg)
		fleet[cli] = cli.Watch(t.Context(), "/k")
	}
	return fleet
}

func TestAClusterWithNoQuorumCausesNoMoves(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		var sent meter
		fleet := smallFleet(t, configOf(c, sent.option))
		sent.awaitChecks(t, 2*len(fleet), c.Endpoints()...)

		for _, m := range c.Members() {
			m.Partition()
		}
		for cli := range fleet {
			eventually(t, "the stall", func() bool { return watcherOf(cli).Stats().StalledStreams == 1 })
		}
		sent.awaitChecks(t, 3*len(fleet), c.Endpoints()...)
		for cli := range fleet {
			require.Zero(t, watcherOf(cli).Stats().Reconnects)
		}
		require.Equal(t, int64(len(fleet)/2)*(byNew.connections(3)+byNewClient.connections(3)), sent.connections.Load())
	})
}

func TestAClusterThatIsSlowAllOverCausesNoMoves(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var sent meter
		ls := linksTo(t, c, 3)
		cfg := configOf(c, ls.option, sent.option)
		fleet := smallFleet(t, cfg)
		sent.awaitChecks(t, 2*len(fleet), cfg.Endpoints...)

		for i, l := range ls {
			l.SetDelay(stallTimeout + time.Duration(i)*stallTimeout/4) // every answer takes two or three timeouts
		}
		sent.awaitChecks(t, 3*len(fleet), cfg.Endpoints...)
		rev := put(t, c.Client(), "/k", "")
		for cli, ch := range fleet {
			expect(t, ch, rev)
			require.Zero(t, watcherOf(cli).Stats().Reconnects)
		}
	})
}

func TestAMoveCostsNoLogin(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithAuth())
		var sent meter
		ls, key := linksTo(t, c, 2), "/"+string(m)
		cfg := configOf(c, ls.option, sent.option)
		cli := m.client(t, cfg)
		var watches []clientv3.WatchChan
		for i := range 4 { // so that New has some on each link
			watches = append(watches, cli.Watch(withTenant(t.Context(), i), key))
		}
		sent.awaitChecks(t, 2, cfg.Endpoints...)

		logins := sent.count("Authenticate")
		ls[ls.index(t, sent.latest(t, "Watch"))].Blackhole()
		rev := put(t, c.Client(), key, "")
		for _, ch := range watches {
			expect(t, ch, rev)
		}
		require.Positive(t, watcherOf(cli).Stats().Reconnects)
		require.Equal(t, logins, sent.count("Authenticate"))
	})
}

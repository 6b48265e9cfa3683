package contract

import (
	"context"
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// requireIdleCost lets the first checks pass, and then measures what is sent in some periods of 10 s.
func requireIdleCost(t *testing.T, sent *meter, periods int, perSecond float64) {
	t.Helper()
	sent.await(t, "check")
	time.Sleep(stallTimeout)
	sent.reset()
	began := time.Now()
	time.Sleep(time.Duration(periods) * 10 * time.Second)
	rate := float64(sent.count("")) / time.Since(began).Seconds()
	t.Logf("%.2f requests/s", rate)
	require.Positive(t, rate)
	require.LessOrEqual(t, rate, perSecond)
	require.Equal(t, sent.count(""), sent.count("check")+sent.count("Watch"), "only probes are sent")
}

func quietGroups(t *testing.T, m maker, n, periods int) {
	c := embedtest.Start(t, embedtest.WithMembers(3))
	var sent meter
	cli := m.client(t, configOf(c, sent.option))
	for i := range n {
		cli.Watch(withTenant(t.Context(), i), "/quiet")
	}
	requireIdleCost(t, &sent, periods, 10)
	require.Equal(t, n, watcherOf(cli).Stats().Streams)
	requireNoAlarm(t, watcherOf(cli))
}

func TestLongQuietWatchesCostLittle(t *testing.T) {
	t.Parallel()
	oneWatch := func(members int) func(*testing.T, maker) {
		return func(t *testing.T, m maker) {
			c := embedtest.Start(t, embedtest.WithMembers(3))
			var sent meter
			cli := m.client(t, configOf(c, linksTo(t, c, members).option, sent.option))
			cli.Watch(t.Context(), "/quiet")
			requireIdleCost(t, &sent, 3, 1)
			require.Equal(t, m.connections(members), sent.connections.Load())
		}
	}
	loads := map[string]func(*testing.T, maker){
		"one member":    oneWatch(1),
		"three members": oneWatch(3),
		"seven members": oneWatch(7),
		"100 groups":    func(t *testing.T, m maker) { quietGroups(t, m, 100, 1) },
	}
	each(t, []string{"one member", "three members", "seven members", "100 groups"}, func(t *testing.T, load string) { eachMaker(t, loads[load]) })
}

func TestSoak2000QuietGroups(t *testing.T) {
	onlyInSoak(t)
	eachMaker(t, func(t *testing.T, m maker) { quietGroups(t, m, 2000, 3) })
}

func TestWatchersOfOneClientShareTheirChecks(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		var sent meter
		cli := m.client(t, configOf(c, sent.option))
		for range 20 {
			w, err := watchstream.New(cli)
			require.NoError(t, err)
			t.Cleanup(func() { _ = w.Close() })
			w.Watch(t.Context(), "/k")
		}
		time.Sleep(6 * stallTimeout)
		require.Positive(t, sent.count("check"))
		require.LessOrEqual(t, sent.count("check"), 6)
		require.Equal(t, m.connections(1), sent.connections.Load())
	})
}

func TestChecksKeepNoTokenAlive(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3), embedtest.WithSimpleTokens(10*time.Second))
		var sent meter
		cli := m.client(t, configOf(c, sent.option))
		cli.Watch(t.Context(), "/k")
		time.Sleep(20 * time.Second)
		sent.reset()
		put(t, cli, "/k", "")
		require.Equal(t, 1, sent.count("Authenticate"), "the token has expired")
	})
}

func TestShortWatchesOfNewShareTheirConnectionsWhichCloseAfterThem(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var sent meter
		var dials atomic.Int64
		cli := byNew.client(t, configOf(c, linksTo(t, c, 2).option, sent.option, dialling(func(ctx context.Context, addr string) (net.Conn, error) {
			dials.Add(1)
			return embedtest.Dial(ctx, addr)
		})))
		for range 10 {
			ctx, cancel := context.WithCancel(t.Context())
			expect(t, cli.Watch(ctx, "/k"), put(t, cli, "/k", ""))
			cancel()
			time.Sleep(time.Second)
		}
		require.Equal(t, byNew.connections(2), dials.Load())
		eventually(t, "the connections to close", func() bool { return sent.connections.Load() == 2 })
	})
}

func TestNewWatchesOnTheClientsConnectionIfNoOtherCanBeMade(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		ls := linksTo(t, c, 2)
		var dials atomic.Int64
		cli := byNew.client(t, configOf(c, ls.option, dialling(func(ctx context.Context, addr string) (net.Conn, error) {
			if dials.Add(1) > int64(len(ls)) {
				return nil, errors.New("too many connections")
			}
			return embedtest.Dial(ctx, addr)
		})))
		put(t, cli, "/k", "")
		opened := within(t, healingTime)
		expect(t, cli.Watch(t.Context(), "/k"), put(t, cli, "/k", ""))
		opened()
	})
}

func TestChecksCarryNothingOfACallersContext(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		type spanKey struct{}
		c := embedtest.Start(t)
		var sent meter
		cli := m.client(t, configOf(c, sent.option))
		cli.Watch(withTenant(context.WithValue(t.Context(), spanKey{}, "span"), 1), "/k")
		sent.await(t, "check")
		sent.await(t, "quorum read")
		for _, r := range sent.requests("") {
			md, _ := metadata.FromOutgoingContext(r.ctx)
			require.Equal(t, r.method == "Watch", r.ctx.Value(spanKey{}) != nil, r.method)
			require.Equal(t, r.method == "Watch", len(md.Get("tenant")) > 0, r.method)
		}
	})
}

func TestChecksThatFailFillNoLog(t *testing.T) {
	t.Parallel()
	eachCase(t, []string{"no permission", "expired token", "no leader", "dead link"}, func(t *testing.T, fault string) {
		serverCore, serverLog := observer.New(zap.WarnLevel)
		opts := []embedtest.Option{embedtest.WithAuth(), embedtest.WithLogger(zap.New(serverCore)), embedtest.WithConfig(func(cfg *embed.Config) {
			cfg.WarningUnaryRequestDuration = patience // left at zero, it has every request logged as slow
		})}
		switch fault {
		case "expired token":
			opts[0] = embedtest.WithJWT(4 * stallTimeout)
		case "no leader":
			opts = append(opts, embedtest.WithMembers(2))
		}
		c := embedtest.Start(t, opts...)
		require.NoError(t, c.AddUser(bounded(t), "user", "password", "/mine/"))
		core, log := observer.New(zap.WarnLevel)
		var sent meter
		ls := linksTo(t, c, 2)
		for _, m := range ourMakers {
			cfg := configOf(c, ls.option, sent.option, embedtest.AsUser("user", "password"))
			if cfg.Logger = zap.New(core); fault != "dead link" {
				cfg.Endpoints = cfg.Endpoints[:1] // alone, it gets quorum reads too
			}
			m.client(t, cfg, watchstream.WithLogger(zap.NewNop())).Watch(t.Context(), "/mine/k")
		}
		serverLog.TakeAll()
		switch fault {
		case "no permission":
			revoke(t, c, "user")
		case "no leader":
			c.Member(1).Stop()
		case "dead link":
			ls[1].Blackhole()
		}

		sent.awaitChecks(t, 2*14, ls[0].Endpoint())
		require.Empty(t, log.All())
		if fault != "no leader" { // of which etcd has much to say by itself
			var lines []string
			for _, entry := range serverLog.All() {
				lines = append(lines, entry.Message)
			}
			t.Logf("%d warnings on the server", len(lines))
			// A refused token is two lines, and each client's is refused a few times, ever more rarely.
			require.LessOrEqual(t, len(lines), 2*2*4, "%q", lines)
		}
	})
}

func TestNewKeepsOneConnectionToEachEndpointOnceAllIsWell(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var sent meter
		ls := linksTo(t, c, 3)
		cfg := configOf(c, ls.option, sent.option)
		cli := byNew.client(t, cfg)
		var watches []clientv3.WatchChan
		for i := range 6 {
			watches = append(watches, cli.Watch(withTenant(t.Context(), i), "/k"))
		}
		for _, l := range ls {
			l.Blackhole()
			rev := put(t, c.Client(), "/k", "")
			for _, ch := range watches {
				expect(t, ch, rev)
			}
			l.Heal()
			time.Sleep(healingTime)
		}
		eventually(t, "the others to close", func() bool { return sent.connections.Load() == byNew.connections(len(ls)) })
	})
}

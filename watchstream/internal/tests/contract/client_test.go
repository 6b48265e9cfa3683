package contract

import (
	"context"
	"io"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"go.uber.org/goleak"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// inBackground starts n calls, and returns where their errors come.
func inBackground(n int, call func() error) <-chan error {
	errs := make(chan error, n)
	for range n {
		go func() { errs <- call() }()
	}
	return errs
}

func requireAllSucceed(t *testing.T, errs <-chan error) {
	t.Helper()
	for range cap(errs) {
		err, _ := await(t, errs)
		require.NoError(t, err)
	}
}

func reading(t *testing.T, kv clientv3.KV, n int) <-chan error {
	ctx := bounded(t)
	return inBackground(n, func() error {
		_, err := kv.Get(ctx, "/k")
		return err
	})
}

// renewedSession returns a session whose keep-alive stream has been answered. Until then the stream
// may yet be replaced, because a member refuses a token that it has not applied.
func renewedSession(t *testing.T, cli *clientv3.Client, ttl int64) *concurrency.Session {
	t.Helper()
	lease, err := cli.Grant(bounded(t), ttl)
	require.NoError(t, err)
	renewals, err := cli.KeepAlive(t.Context(), lease.ID)
	require.NoError(t, err)
	_, ok := await(t, renewals)
	require.True(t, ok)
	session, err := concurrency.NewSession(cli, concurrency.WithLease(lease.ID))
	require.NoError(t, err)
	t.Cleanup(session.Orphan)
	return session
}

func TestTheWholeClientLeavesAnUnwellMember(t *testing.T) {
	t.Parallel()
	eachCase(t, []string{"dead link", "partition", "lag"}, func(t *testing.T, fault string) {
		c := embedtest.Start(t, embedtest.WithMembers(3), noSplitVotes, embedtest.WithAuth())
		var sent meter
		ls := linksTo(t, c, 3)
		cfg := configOf(c, ls.option, sent.option)
		cli := byNewClient.client(t, cfg)
		const ttl = 5 // so that a renewal comes before etcd ends the stream for want of a leader, which costs a login
		session := renewedSession(t, cli, ttl)
		i := ls.index(t, sent.latest(t, "LeaseKeepAlive"))
		unwell, majority := ls[i].Endpoint(), clientBeside(t, c, c.Member(i))
		sent.awaitWorstMoment(t, unwell)
		logins := sent.count("Authenticate")

		switch fault {
		case "dead link":
			ls[i].Blackhole()
		case "partition":
			c.Member(i).Partition()
		case "lag":
			c.Member(i).Lag(time.Minute)
		}
		began, healed := time.Now(), within(t, healingTime)
		putSomehow(t, majority)
		reads := reading(t, cli, 6)
		requireAllSucceed(t, reads)
		eventually(t, "the keep-alives to move", func() bool { return sent.latest(t, "LeaseKeepAlive") != unwell })
		healed()
		require.Equal(t, logins, sent.count("Authenticate"))

		sent.reset()
		for range 3 {
			mutex, election := concurrency.NewMutex(session, "/lock"), concurrency.NewElection(session, "/election")
			require.NoError(t, mutex.Lock(bounded(t)))
			require.NoError(t, mutex.Unlock(bounded(t)))
			require.NoError(t, election.Campaign(bounded(t), "me"))
			require.NoError(t, election.Resign(bounded(t)))
			_, err := cli.Authenticate(bounded(t), cfg.Username, cfg.Password)
			require.NoError(t, err)
		}
		for _, method := range []string{"Txn", "DeleteRange", "Authenticate"} {
			require.Positive(t, sent.count(method), method)
			require.Zero(t, sent.countTo(method, unwell), method)
		}

		select {
		case <-session.Done():
			t.Fatal("the session has ended")
		case <-time.After(time.Until(began.Add((ttl + 1) * time.Second))):
		}
		left, err := majority.TimeToLive(bounded(t), session.Lease())
		require.NoError(t, err)
		require.Positive(t, left.TTL)
	})
}

func TestAWriteOnASilentLinkIsLeftToFinishAndIsNotSentAgain(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		var sent meter
		ls := linksTo(t, c, 2)
		cfg := configOf(c, ls.option, sent.option)
		cli := byNewClient.client(t, cfg)
		sent.awaitChecks(t, 2, cfg.Endpoints...)

		ls[0].Blackhole()
		ctx := bounded(t)
		const n = 4
		puts := inBackground(n, func() error {
			_, err := cli.Put(ctx, "/k", "")
			return err
		})
		eventually(t, "the writes to be sent", func() bool { return sent.count("Put") == n })
		require.Positive(t, sent.countTo("Put", ls[0].Endpoint()))
		requireAllSucceed(t, reading(t, cli, 2)) // one of which has to wait until the member is given up
		ls[0].Heal()
		requireAllSucceed(t, puts)
		require.Equal(t, n, sent.count("Put"))
	})
}

// awaitReadsAt reads until exactly the given endpoints serve the reads.
func awaitReadsAt(t *testing.T, cli *clientv3.Client, sent *meter, endpoints ...string) {
	t.Helper()
	type mark struct{}
	eventually(t, "reads at "+strings.Join(endpoints, " "), func() bool {
		sent.reset()
		for range 6 {
			_, err := cli.Get(context.WithValue(bounded(t), mark{}, true), "/k", clientv3.WithSerializable())
			require.NoError(t, err)
		}
		var used []string
		for _, r := range sent.requests("Range") {
			if r.ctx.Value(mark{}) != nil {
				used = append(used, r.to)
			}
		}
		time.Sleep(stallTimeout / 8)
		return slices.Equal(slices.Compact(slices.Sorted(slices.Values(used))), slices.Sorted(slices.Values(endpoints)))
	})
}

func TestWithNoWellMemberAllAreUsedAndOneThatRecoversIsUsedAgain(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		var sent meter
		cli := byNewClient.client(t, configOf(c, sent.option))

		c.Member(0).Partition()
		awaitReadsAt(t, cli, &sent, c.Endpoints()[1:]...)
		c.Member(1).Partition()
		awaitReadsAt(t, cli, &sent, c.Endpoints()...)
		c.Member(0).Heal()
		awaitReadsAt(t, cli, &sent, c.Member(0).Endpoint(), c.Member(2).Endpoint())
		c.Member(1).Heal()
		awaitReadsAt(t, cli, &sent, c.Endpoints()...)
	})
}

// A stream may go without a login, which must not leave it with a token that has died.
func TestAClientWhoseTokenDiedWithItsServerLogsInAgain(t *testing.T) {
	t.Parallel()
	eachCase(t, []string{"restart", "restore", "replace"}, func(t *testing.T, fault string) {
		c := embedtest.Start(t, embedtest.WithAuth())
		snapshot, err := c.Snapshot(bounded(t))
		require.NoError(t, err)
		for range 50 { // a token names a log index, and a server waits for its log to get there
			put(t, c.Client(), "/other", "")
		}
		var sent meter
		watches := make(map[*clientv3.Client]clientv3.WatchChan)
		for range 8 { // the danger is to a stream that learns of the break before health does
			cli := byNewClient.client(t, configOf(c, sent.option))
			watches[cli] = cli.Watch(t.Context(), "/k")
		}
		sent.awaitChecks(t, 2*len(watches), c.Endpoints()...)

		switch fault {
		case "restart":
			require.NoError(t, c.Member(0).Restart(bounded(t)))
		case "restore":
			require.NoError(t, c.Restore(bounded(t), snapshot))
		case "replace":
			require.NoError(t, c.Replace(bounded(t)))
		}
		noticed := within(t, noticeTime)
		for cli, ch := range watches {
			if fault != "restart" {
				require.ErrorIs(t, ending(t, ch), watchstream.ErrClusterChanged)
				watches[cli] = cli.Watch(t.Context(), "/k")
			}
		}
		for cli := range watches {
			rev := put(t, cli, "/k", "")
			for _, ch := range watches {
				expect(t, ch, rev)
			}
		}
		noticed()
	})
}

func TestMaintenanceReachesAMemberThatOtherCallsAvoid(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), embedtest.WithAuth())
		var sent meter
		cli := byNewClient.client(t, configOf(c, sent.option))
		askEach := func() {
			for _, m := range c.Members() {
				resp, err := cli.Status(bounded(t), m.Endpoint())
				require.NoError(t, err)
				require.Equal(t, m.ID(), resp.Header.MemberId)
			}
		}
		// A login is a log entry, and a member that is cut off before it gets the entry waits for it.
		eventually(t, "every member to know the token", func() bool {
			logins := sent.count("Authenticate")
			askEach()
			return sent.count("Authenticate") == logins
		})

		c.Member(0).Partition()
		awaitReadsAt(t, cli, &sent, c.Endpoints()[1:]...)
		askEach()
		awaitReadsAt(t, cli, &sent, c.Endpoints()[1:]...)
	})
}

func TestAClientReplacesAForgottenConnectionToItsOnlyEndpoint(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		var sent meter
		ls := linksTo(t, c, 1)
		cli := byNewClient.client(t, configOf(c, ls.option, sent.option))
		ch := cli.Watch(t.Context(), "/k")
		sent.awaitWorstMoment(t, ls[0].Endpoint())

		ls[0].Freeze()
		healed := within(t, healingTime)
		reads := reading(t, cli, 2)
		expect(t, ch, put(t, c.Client(), "/k", ""))
		requireAllSucceed(t, reads)
		healed()
		expect(t, ch, put(t, cli, "/k", ""))
		ls[0].Heal()
		eventually(t, "the old connection to close", func() bool { return sent.connections.Load() == 1 })
	})
}

func TestLongALargeMessageOnASlowLinkGetsThrough(t *testing.T) {
	t.Parallel()
	value := strings.Repeat("v", 1200<<10)
	loads := map[string][]string{
		"one link":  {"get", "put", "event", "event after a fast get", "put after a fast one"},
		"two links": {"get", "get after a fast one", "put after a fast one"},
	}
	each(t, []string{"one link", "two links"}, func(t *testing.T, links string) {
		eachCase(t, loads[links], func(t *testing.T, load string) {
			c := embedtest.Start(t)
			rev := put(t, c.Client(), "/k", value)
			var sent meter
			ls := linksTo(t, c, map[string]int{"one link": 1, "two links": 2}[links])
			cfg := configOf(c, ls.option, sent.option)
			cli := byNewClient.client(t, cfg)
			sent.awaitChecks(t, 2, cfg.Endpoints...)
			if strings.Contains(load, "fast") { // gRPC widens its window, so that checks queue behind the message
				requireAllSucceed(t, reading(t, cli, 4))
				for i := 0; i < 4 && strings.HasPrefix(load, "put"); i++ {
					put(t, cli, "/other", value)
				}
				sent.reset()
			}
			for _, l := range ls {
				l.SetRate(60 * kib) // which makes it take ten timeouts
			}
			switch load {
			case "get", "get after a fast one":
				requireAllSucceed(t, reading(t, cli, 1))
				require.Equal(t, 1, sent.count("Range"))
			case "put", "put after a fast one":
				put(t, cli, "/other", value)
			case "event", "event after a fast get":
				expect(t, cli.Watch(t.Context(), "/k", clientv3.WithRev(rev)), rev)
				requireNoAlarm(t, watcherOf(cli))
			}
		})
	})
}

// unixSocketTo returns the endpoint of a socket that leads to a TCP endpoint.
func unixSocketTo(t *testing.T, endpoint string) string {
	path := filepath.Join(t.TempDir(), "s")
	l, err := net.Listen("unix", path)
	require.NoError(t, err)
	var relays sync.WaitGroup
	t.Cleanup(func() {
		_ = l.Close()
		relays.Wait()
	})
	relay := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	relays.Go(func() {
		for near, err := l.Accept(); err == nil; near, err = l.Accept() {
			far, err := net.Dial("tcp", endpoint)
			if err != nil {
				_ = near.Close()
				continue
			}
			relays.Go(func() { relay(near, far) })
			relays.Go(func() { relay(far, near) })
		}
	})
	return "unix://" + path
}

// Sockets are real, so time is too.
func TestUnixSocketsAreToldApart(t *testing.T) {
	t.Parallel()
	c := embedtest.Start(t)
	each(t, ourMakers, func(t *testing.T, m maker) {
		var sent meter
		ls := linksTo(t, c, 2)
		sockets := []string{unixSocketTo(t, ls[0].Endpoint()), unixSocketTo(t, ls[1].Endpoint())}
		cli := m.client(t, configOf(c, embedtest.Via(sockets...), sent.option), watchstream.WithStallTimeout(500*time.Millisecond))
		ch := cli.Watch(t.Context(), t.Name())
		ls[slices.Index(sockets, "unix://"+sent.latest(t, "Watch"))].Blackhole()
		expect(t, ch, put(t, c.Client(), t.Name(), ""))
		require.Equal(t, uint64(1), watcherOf(cli).Stats().Reconnects)
	})
}

func TestNewClientHonoursItsConfig(t *testing.T) {
	t.Parallel()
	eachCase(t, []string{"checks on", "checks off"}, func(t *testing.T, checks string) {
		c := embedtest.Start(t, embedtest.WithMembers(2), embedtest.WithTLS(), embedtest.WithAuth())
		var sent meter
		var intercepted traffic
		var dials atomic.Int64
		cfg := configOf(c, embedtest.Via("https://"+c.Member(0).Endpoint()), sent.option, intercepted.option)
		cfg.AutoSyncInterval, cfg.MaxCallSendMsgSize = 100*time.Millisecond, 1<<10
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
			dials.Add(1)
			return embedtest.Dial(ctx, addr)
		}))
		cli := byNewClient.client(t, cfg, watchstream.WithStallTimeout(map[string]time.Duration{"checks on": stallTimeout}[checks]))
		ch := cli.Watch(t.Context(), t.Name())

		awaitReadsAt(t, cli, &sent, c.Endpoints()...)
		expect(t, ch, put(t, cli, t.Name(), ""))
		_, err := cli.Put(bounded(t), t.Name(), strings.Repeat("v", 2<<10))
		require.Equal(t, codes.ResourceExhausted, status.Code(err))
		require.Positive(t, intercepted.calls.Load())
		require.Positive(t, intercepted.streams.Load())
		require.GreaterOrEqual(t, dials.Load(), int64(2))
		requireNoAlarm(t, watcherOf(cli))
	})
}

// It is not parallel, so that every new goroutine is its own.
func TestNewClientLeavesNothingRunning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		good := configOf(c)
		wrongPassword := good
		wrongPassword.Password = "wrong"
		put(t, c.Client(), "/k", "")
		before := goleak.IgnoreCurrent()

		for want, attempt := range map[string]func() (*clientv3.Client, error){
			"WithStallTimeout":       func() (*clientv3.Client, error) { return watchstream.NewClient(good, watchstream.WithStallTimeout(1)) },
			"an option is nil":       func() (*clientv3.Client, error) { return watchstream.NewClient(good, nil) },
			"no available endpoints": func() (*clientv3.Client, error) { return watchstream.NewClient(clientv3.Config{Logger: zap.NewNop()}) },
			"authentication failed":  func() (*clientv3.Client, error) { return watchstream.NewClient(wrongPassword) },
		} {
			cli, err := attempt()
			require.ErrorContains(t, err, want)
			require.Nil(t, cli)
		}
		cli := byNewClient.client(t, good)
		ch := cli.Watch(t.Context(), "/k")
		require.NoError(t, cli.Close())
		expectClosed(t, ch)
		goleak.VerifyNone(t, before)
	})
}

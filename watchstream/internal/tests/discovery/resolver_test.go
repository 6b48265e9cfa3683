package discovery

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	etcdresolver "go.etcd.io/etcd/client/v3/naming/resolver"
	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
)

func TestABackendThatWasReplacedInACompactedOutageIsReached(t *testing.T) {
	t.Parallel()
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				cluster, link := linked(t)
				a, _ := backend(t)
				b, _ := backend(t)
				put(t, cluster, k.namespace+"svc/a", record(a))
				cli, logs := k.client(t, link.Endpoint())
				etcds, err := etcdresolver.NewBuilder(cli)
				require.NoError(t, err)
				theirs, conn := dial(t, etcds), dial(t, newBuilder(t, cli))
				reaches(t, theirs, a)
				reaches(t, conn, a)

				cut(link)
				remove(t, cluster, k.namespace+"svc/a")
				put(t, cluster, k.namespace+"svc/b", record(b))
				put(t, cluster, "elsewhere", "")
				_, err = cluster.Compact(patient(t))
				require.NoError(t, err)
				reaches(t, conn, a)
				link.Heal()

				reaches(t, conn, b)
				// This is the last thing that etcd's resolver does.
				eventually(t, func(c *assert.CollectT) { require.NotZero(c, logs.FilterMessage("watch failed").Len()) })
				got, err := call(patient(t), theirs)
				require.NoError(t, err)
				require.Equal(t, a, got, "etcd's resolver has been mended: correct the docs")
			})
		})
	}
}

func TestARestoreIsFollowed(t *testing.T) {
	t.Parallel()
	for _, k := range []kind{stock, ours} {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				cluster := embedtest.Start(t)
				a, stopA := backend(t)
				b, _ := backend(t)
				put(t, cluster, "svc/x", record(b))
				snapshot, err := cluster.Snapshot(patient(t))
				require.NoError(t, err)
				cli, _ := k.client(t, cluster.Endpoints()[0])
				conn := dial(t, newBuilder(t, cli))
				reaches(t, conn, b)
				put(t, cluster, "svc/x", record(a))
				reaches(t, conn, a) // so the watch has seen the revision that is about to be lost

				require.NoError(t, cluster.Restore(patient(t), snapshot))
				if k.name == stock.name {
					stopA() // Its Watcher says nothing, so it takes a failed connection.
				}
				reaches(t, conn, b)
			})
		})
	}
}

func TestTargetsMeanWhatTheyDoToEtcdsResolver(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		for _, key := range []string{"svc", "svc/a", "svc/deep/b", "svc//c", "svc2/d", "/svc/e", "s v/f"} {
			put(t, cluster, key, `{"Addr":"`+key+`","Metadata":{"weight":[1]}}`)
		}
		etcds, err := etcdresolver.NewBuilder(cluster.Client())
		require.NoError(t, err)
		builder := newBuilder(t, cluster.Client())
		require.Equal(t, etcds.Scheme(), builder.Scheme())
		for target, want := range map[string][]string{
			"etcd:///svc":          {"svc/a", "svc/deep/b", "svc//c"},
			"etcd:svc":             {"svc/a", "svc/deep/b", "svc//c"},
			"etcd://ignored/svc2":  {"svc2/d"},
			"etcd:///svc/":         {"svc//c"},
			"etcd:////svc":         {"/svc/e"},
			"etcd:///svc/deep?x=y": {"svc/deep/b"},
			"etcd:///s%20v":        {"s v/f"},
		} {
			resolve(t, etcds, target).has(t, want...)
			resolve(t, builder, target).has(t, want...)
		}
	})
}

func TestAServiceIsEmptyOnlyOnceItHasHadABackend(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		put(t, cluster, "svc/junk", "")
		cli, logs := stock.client(t, cluster.Endpoints()[0])
		s := resolve(t, newBuilder(t, cli), "etcd:///svc")
		eventually(t, func(c *assert.CollectT) { require.NotZero(c, logs.FilterMessageSnippet("malformed").Len()) })

		put(t, cluster, "svc/a", record("a"))
		s.has(t, "a")
		remove(t, cluster, "svc/a")
		require.Equal(t, [][]string{{"a"}, {}}, s.has(t))
	})
}

func TestAMalformedRecordIsSkippedAndLoggedOnceByKey(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		put(t, cluster, "svc/a", record("a"))
		want := []string{"svc/a"}
		for i, value := range []string{"§ecret", `{"Addr":7357}`, `{"Metadata":"§ecret"}`, `["§ecret"]`, "null", ""} {
			want = append(want, fmt.Sprint("svc/bad", i))
			put(t, cluster, want[i+1], value)
		}
		cli, logs := ours.client(t, cluster.Endpoints()[0])
		s := resolve(t, newBuilder(t, cli), "etcd:///svc")
		s.has(t, "a")

		put(t, cluster, "svc/a", "§ecret")
		put(t, cluster, "svc/bad0", record("mended"))
		s.has(t, "a", "mended")
		remove(t, cluster, "svc/a")
		s.has(t, "mended")

		var logged []string
		for _, entry := range logs.FilterMessageSnippet("malformed").All() {
			logged = append(logged, fmt.Sprint(entry.ContextMap()["key"]))
			require.NotRegexp(t, "§|Â|ecret|7357", fmt.Sprint(entry.ContextMap()))
		}
		require.ElementsMatch(t, want, logged)
	})
}

func TestClientsDoNotAllPreferTheSameBackend(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		put(t, cluster, "svc/a", record("a"))
		put(t, cluster, "svc/b", record("b"))
		builder, first := newBuilder(t, cluster.Client()), map[string]bool{}
		for i := 0; i < 64 && len(first) < 2; i++ {
			first[resolve(t, builder, "etcd:///svc").has(t, "a", "b")[0][0]] = true
		}
		require.Len(t, first, 2)
	})
}

func TestTheHistoryOfAnOutageIsNotReplayedToGRPC(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster, link := linked(t)
		put(t, cluster, "svc/a", record("first"))
		cli, _ := ours.client(t, link.Endpoint())
		s := resolve(t, newBuilder(t, cli), "etcd:///svc")
		s.has(t, "first")

		cut(link)
		const changes = 200
		for i := range changes {
			put(t, cluster, "svc/a", record(fmt.Sprint(i+1)))
		}
		link.Heal()
		require.Less(t, len(s.has(t, fmt.Sprint(changes))), changes/4)
	})
}

func TestBackendsAreFoundWithoutAQuorum(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t, embedtest.WithMembers(2))
		put(t, cluster, "svc/a", record("a"))
		cli, _ := stock.client(t, cluster.Member(0).Endpoint())
		_, err := cli.Get(patient(t), "svc/a") // so that this member has it
		require.NoError(t, err)

		cluster.Member(1).Partition()
		s := resolve(t, newBuilder(t, cli), "etcd:///svc")
		s.has(t, "a")

		cluster.Member(1).Heal()
		eventually(t, func(c *assert.CollectT) {
			_, err := cli.Get(t.Context(), "svc/a")
			require.NoError(c, err)
		})
		put(t, cluster, "svc/a", record("b"))
		s.has(t, "b")
	})
}

func TestADeniedPermissionFailsCallsUntilItIsGranted(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t, embedtest.WithAuth())
		require.NoError(t, cluster.AddUser(patient(t), "app", "password", "other/"))
		a, _ := backend(t)
		put(t, cluster, "svc/a", record(a))
		cli, _ := stock.client(t, cluster.Endpoints()[0], embedtest.AsUser("app", "password"))
		conn := dial(t, newBuilder(t, cli))

		_, err := call(patient(t), conn)
		require.ErrorContains(t, err, "permission denied")
		require.Equal(t, codes.Unavailable, status.Code(err))

		_, err = cluster.Client().UserGrantRole(patient(t), "app", "root")
		require.NoError(t, err)
		reaches(t, conn, a)

		s := resolve(t, newBuilder(t, cli), "etcd:///svc")
		s.has(t, a)
		_, err = cluster.Client().UserRevokeRole(patient(t), "app", "root")
		require.NoError(t, err)
		s.ResolveNow(resolver.ResolveNowOptions{})
		s.fails(t, "permission denied")
		reaches(t, conn, a)
	})
}

func TestRecordsThatAreTooLargeForOneMessageAreListedInPages(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		want := []string{"a", "b", "c"}
		for _, addr := range want {
			put(t, cluster, "svc/"+addr, record(addr)+strings.Repeat(" ", 1000))
		}
		cli, _ := stock.client(t, cluster.Endpoints()[0], func(cfg *clientv3.Config) { cfg.MaxCallSendMsgSize, cfg.MaxCallRecvMsgSize = 1500, 1500 })
		resolve(t, newBuilder(t, cli), "etcd:///svc").has(t, want...)
	})
}

func TestAClosedClientIsReportedAndLeavesTheBackends(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		a, _ := backend(t)
		put(t, cluster, "svc/a", record(a))
		cli, logs := ours.client(t, cluster.Endpoints()[0])
		builder := newBuilder(t, cli)
		conn := dial(t, builder)
		reaches(t, conn, a)

		require.NoError(t, cli.Close())
		eventually(t, func(c *assert.CollectT) { require.NotZero(c, logs.FilterMessageSnippet("cannot read").Len()) })
		reaches(t, conn, a)
		_, err := call(patient(t), dial(t, builder))
		require.ErrorContains(t, err, "client was closed")
	})
}

// Not parallel, since it looks at every goroutine.
func TestCloseLeavesNoGoroutineInAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, link := linked(t)
		put(t, cluster, "svc/a", record("a"))
		cli, _ := stock.client(t, link.Endpoint())
		_, err := cli.Get(patient(t), "connect")
		require.NoError(t, err)
		before := goleak.IgnoreCurrent()

		synced := resolve(t, newBuilder(t, cli), "etcd:///svc")
		synced.has(t, "a")
		put(t, cluster, "svc/a", record("b"))
		synced.has(t, "b")
		link.Blackhole()
		synced.ResolveNow(resolver.ResolveNowOptions{})
		listing := resolve(t, newBuilder(t, cli), "etcd:///svc")
		synced.Close()
		listing.Close()

		link.Heal() // The server, which is in this process, has goroutines for the watch too.
		for ctx := patient(t); goleak.Find(before) != nil; {
			require.NoError(t, ctx.Err(), goleak.Find(before))
		}
	})
}

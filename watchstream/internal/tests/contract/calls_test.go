package contract

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"
	"google.golang.org/grpc"
	grpchealth "google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// steered is the ways in which all of a client's calls are kept on members that are well.
var steered = []maker{byNewClient, throughOurProxy}

// write makes a write with a deadline of a second at every interval, until the given time has passed. It
// returns when each of those that failed had begun.
func write(t *testing.T, kv clientv3.KV, interval, lasting time.Duration) (failed []time.Duration) {
	var mu sync.Mutex
	var writes sync.WaitGroup
	for at := time.Duration(0); at < lasting; at += interval {
		writes.Go(func() {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			if _, err := kv.Put(ctx, "/k", ""); err != nil {
				mu.Lock()
				defer mu.Unlock()
				failed = append(failed, at)
			}
		})
		time.Sleep(interval)
	}
	writes.Wait()
	return failed
}

func TestLongWritesSoonAvoidADeadLink(t *testing.T) {
	t.Parallel()
	eachCase(t, steered, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		ls := linksTo(t, c, 3)
		cli := clientOfAll(t, m, c, ls)
		require.Empty(t, write(t, cli, 10*time.Millisecond, 500*time.Millisecond))
		ls[aFollower(t, c)].Blackhole()
		failed := write(t, cli, 10*time.Millisecond, 1500*time.Millisecond)
		t.Logf("the last of %d writes went there after %v", len(failed), slices.Max(failed))
		require.LessOrEqual(t, slices.Max(failed), 500*time.Millisecond)
	})
}

func TestAnIdleClientsFirstCallAvoidsADeadLink(t *testing.T) {
	t.Parallel()
	eachCase(t, []string{"3", "7"}, func(t *testing.T, endpoints string) {
		c := embedtest.Start(t)
		ls := linksTo(t, c, int(endpoints[0]-'0'))
		var clients []*clientv3.Client
		for range 12 { // the fault finds each at another point of its checks
			clients = append(clients, byNewClient.client(t, configOf(c, ls.option)))
			time.Sleep(700 * time.Millisecond)
		}
		ls[0].Blackhole()
		time.Sleep(healingTime)
		for _, cli := range clients {
			require.Empty(t, write(t, cli, time.Microsecond, time.Duration(len(ls))*time.Microsecond))
		}
	})
}

// withRangeStream has a member before 3.7 answer RangeStream with one empty response.
var withRangeStream = embedtest.WithConfig(func(cfg *embed.Config) {
	cfg.GRPCAdditionalServerOptions = append(cfg.GRPCAdditionalServerOptions, grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error {
		if err := s.RecvMsg(new(pb.RangeRequest)); err != nil {
			return err
		}
		return s.SendMsg(new(pb.StatusRequest))
	}))
})

func TestLongAReadInFlightIsAnsweredByAnotherMember(t *testing.T) {
	t.Parallel()
	reads := map[string]func(context.Context, *clientv3.Client) error{
		"Range": func(ctx context.Context, cli *clientv3.Client) error {
			resp, err := cli.Get(ctx, "/k")
			if err == nil && len(resp.Kvs) != 1 {
				return fmt.Errorf("got %v", resp)
			}
			return err
		},
		"Txn": func(ctx context.Context, cli *clientv3.Client) error {
			_, err := cli.Txn(ctx).Then(clientv3.OpGet("/k")).Commit()
			return err
		},
		"RangeStream": func(ctx context.Context, cli *clientv3.Client) error {
			stream, err := cli.ActiveConnection().NewStream(ctx, &grpc.StreamDesc{ServerStreams: true}, "/etcdserverpb.KV/RangeStream")
			if err != nil {
				return err
			}
			if err := stream.SendMsg(&pb.RangeRequest{Key: []byte("/k")}); err != nil {
				return err
			}
			return stream.RecvMsg(new(pb.StatusRequest)) // a message with no fields takes any
		},
	}
	each(t, []string{"Range", "Txn", "RangeStream"}, func(t *testing.T, read string) {
		eachCase(t, steered, func(t *testing.T, m maker) {
			c := embedtest.Start(t, embedtest.WithMembers(3), withRangeStream)
			ls := linksTo(t, c, 3)
			cli, ctx := clientOfAll(t, m, c, ls), bounded(t)
			put(t, cli, "/k", "")
			ls[aFollower(t, c)].Blackhole()
			answered := within(t, time.Second)
			requireAllSucceed(t, inBackground(300, func() error { return reads[read](ctx, cli) }))
			answered()
			if m == byNewClient {
				require.Equal(t, uint64(100), watcherOf(cli).Stats().SecondAttempts)
			}
		})
	})
}

func TestLongAReadWhoseAnswerIsArrivingIsSentOnce(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		for i := range 16 {
			put(t, c.Client(), fmt.Sprint("/big/", i), strings.Repeat("v", 1<<20))
		}
		var sent meter
		ls := linksTo(t, c, 3)
		cli := byNewClient.client(t, configOf(c, ls.option, sent.option))
		read := func() {
			_, err := cli.Get(bounded(t), "/big/", clientv3.WithPrefix())
			require.NoError(t, err)
		}
		for range ls { // gRPC widens its windows, so that checks queue behind the answer
			read()
		}
		for _, l := range ls {
			l.SetRate(1e6)
		}
		sent.reset()
		done := within(t, 18*time.Second)
		read()
		done()
		require.Equal(t, 1, sent.count("Range"))
	})
}

func TestLongCallsAvoidAFollowerThatIsNotHeard(t *testing.T) {
	t.Parallel()
	eachCase(t, steered, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		cli := clientOfAll(t, m, c, linksTo(t, c, 3))
		c.Member(aFollower(t, c)).Mute()
		failed := write(t, cli, 200*time.Millisecond, 25*time.Second)
		t.Logf("the last write that failed began after %v", slices.Max(failed))
		require.Less(t, slices.Max(failed), healingTime)
	})
}

// announcing has each member's health service replaced by one that the test controls. A real
// defragmentation takes no virtual time.
func announcing(services *[]*grpchealth.Server) embedtest.Option {
	return embedtest.WithConfig(func(cfg *embed.Config) {
		service := grpchealth.NewServer()
		*services = append(*services, service)
		cfg.GRPCAdditionalServerOptions = append(cfg.GRPCAdditionalServerOptions, grpc.ChainStreamInterceptor(
			func(srv any, s grpc.ServerStream, info *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
				if info.FullMethod == healthpb.Health_Watch_FullMethodName {
					srv = service
				}
				return handle(srv, s)
			}))
	})
}

func TestLongNoWriteGoesToAMemberThatAnnouncesADefragmentation(t *testing.T) {
	t.Parallel()
	eachCase(t, steered, func(t *testing.T, m maker) {
		var services []*grpchealth.Server
		c := embedtest.Start(t, embedtest.WithMembers(3), announcing(&services))
		require.Len(t, services, 3)
		cli, i := clientOfAll(t, m, c, linksTo(t, c, 3)), aFollower(t, c)
		time.Sleep(time.Second)

		services[i].SetServingStatus("", healthpb.HealthCheckResponse_NOT_SERVING)
		c.Member(i).HoldStore()
		time.Sleep(time.Millisecond) // for the announcement to arrive
		require.Empty(t, write(t, cli, 60*time.Millisecond, 6*time.Second))

		c.Member(i).Heal()
		services[i].SetServingStatus("", healthpb.HealthCheckResponse_SERVING)
		eventually(t, "the member to be used again", func() bool {
			resp, err := cli.Get(bounded(t), "/k")
			return err == nil && resp.Header.MemberId == c.Member(i).ID()
		})
	})
}

func dialling(dial func(context.Context, string) (net.Conn, error)) embedtest.ClientOption {
	return func(cfg *clientv3.Config) { cfg.DialOptions = append(cfg.DialOptions, grpc.WithContextDialer(dial)) }
}

func TestLongNothingGoesToAnAddressThatComesBackAsAnotherCluster(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c, other := embedtest.Start(t, embedtest.WithMembers(3)), embedtest.Start(t)
		var replaced atomic.Pointer[string]
		core, log := observer.New(zap.WarnLevel)
		cli := m.client(t, configOf(c, dialling(func(ctx context.Context, addr string) (net.Conn, error) {
			if r := replaced.Load(); r != nil && *r == addr {
				addr = other.Member(0).Endpoint()
			}
			return embedtest.Dial(ctx, addr)
		})), watchstream.WithLogger(zap.New(core)))
		ch, member := watchOnMember(t, c, cli, "/watched")
		time.Sleep(time.Second)

		replaced.Store(new(member.Endpoint()))
		member.Stop()
		if m == byNewClient {
			write(t, cli, 20*time.Millisecond, 3*time.Second)
		}
		time.Sleep(time.Minute) // in which streams may spread out
		resp, err := other.Client().Get(bounded(t), "/k")
		require.NoError(t, err)
		require.Empty(t, resp.Kvs)
		expect(t, ch, put(t, c.Client(), "/watched", ""))
		require.Equal(t, 1, watcherOf(cli).Stats().UnwellMembers)
		require.Equal(t, 1, log.FilterField(zap.String("symptom", "another cluster")).Len())
	})
}

func TestAClientFollowsAClusterThatIsReplacedWhole(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		cli := clientOfAll(t, byNewClient, c, linksTo(t, c, 3))
		require.NoError(t, c.Replace(bounded(t)))
		followed := within(t, healingTime)
		putSomehow(t, cli)
		followed()
	})
}

func TestClientsWithAPasswordStartBesideAPartitionedMember(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), embedtest.WithAuth())
		c.Member(aFollower(t, c)).Partition()
		time.Sleep(10 * time.Second)
		cfg := configOf(c)
		cfg.DialTimeout = 2 * time.Second
		var slowest time.Duration
		for range 20 {
			began := time.Now()
			cli := byNewClient.client(t, cfg)
			slowest = max(slowest, time.Since(began))
			requireAllSucceed(t, reading(t, cli, 3))
		}
		t.Logf("the slowest took %v", slowest)
	})
}

func TestAClientIsSoonBackAfterALongOutage(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		watches := make(map[*clientv3.Client]clientv3.WatchChan)
		for range 8 {
			cli := m.client(t, configOf(c))
			watches[cli] = cli.Watch(t.Context(), "/k")
		}
		c.Member(0).Stop()
		time.Sleep(80 * time.Second)
		require.NoError(t, c.Member(0).Restart(bounded(t)))
		back, rev := within(t, healingTime), put(t, c.Client(), "/k", "")
		for cli, ch := range watches {
			expect(t, ch, rev)
			if m == byNewClient {
				requireAllSucceed(t, reading(t, cli, 1))
			}
		}
		back()
	})
}

func TestASlowClusterGetsNoReadTwice(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		ls := linksTo(t, c, 3)
		cli := clientOfAll(t, byNewClient, c, ls)
		for i, l := range ls {
			l.SetDelay(time.Second + time.Duration(i)*300*time.Millisecond)
		}
		for range 5 {
			requireAllSucceed(t, reading(t, cli, 30))
		}
		require.Zero(t, watcherOf(cli).Stats().SecondAttempts)
	})
}

func TestASecondAttemptThatFailsChangesNothing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var refusing atomic.Bool
		c := embedtest.Start(t, embedtest.WithConfig(func(cfg *embed.Config) {
			cfg.GRPCAdditionalServerOptions = append(cfg.GRPCAdditionalServerOptions, grpc.ChainUnaryInterceptor(
				func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
					if refusing.Load() {
						return nil, rpctypes.ErrGRPCRequestTooManyRequests
					}
					return handle(ctx, req)
				}))
		}))
		ls := linksTo(t, c, 2)
		cli := byNewClient.client(t, configOf(c, ls.option))
		time.Sleep(time.Second)
		ls[0].Blackhole()
		reads := reading(t, cli, 400)
		time.Sleep(10 * time.Millisecond)
		refusing.Store(true)
		time.Sleep(10 * time.Second)
		refusing.Store(false)
		tried := watcherOf(cli).Stats().SecondAttempts
		ls[0].Heal()
		requireAllSucceed(t, reads)
		require.Positive(t, tried)
		require.LessOrEqual(t, tried, uint64(32+10), "the budget is 32, and one more for each second")
	})
}

func TestACallersOwnLoginAlwaysReachesEtcd(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithAuth())
		var sent meter
		ls := linksTo(t, c, 2)
		cfg := configOf(c, ls.option, sent.option)
		cli := byNewClient.client(t, cfg)
		renewedSession(t, cli, 30)
		time.Sleep(time.Second)
		ls[ls.index(t, sent.latest(t, "LeaseKeepAlive"))].Blackhole()
		tokens := make(map[string]bool)
		for range 100 { // beyond the time at which the keep-alives move
			resp, err := cli.Authenticate(bounded(t), cfg.Username, cfg.Password)
			require.NoError(t, err)
			require.False(t, tokens[resp.Token], "a token was given twice")
			tokens[resp.Token] = true
			time.Sleep(120 * time.Millisecond)
		}
	})
}

func TestLongAMemberWithoutWatchesIsLoggedOnceWhenUnwellAndOnceWhenWell(t *testing.T) {
	t.Parallel()
	each(t, []string{"dead link", "partition", "stopped"}, func(t *testing.T, fault string) {
		synctest.Test(t, func(t *testing.T) {
			c := embedtest.Start(t, embedtest.WithMembers(3))
			ls, i := linksTo(t, c, 3), aFollower(t, c)
			core, log := observer.New(zap.InfoLevel)
			byNewClient.client(t, configOf(c, ls.option), watchstream.WithLogger(zap.New(core)))
			time.Sleep(time.Second)
			map[string]func(){"dead link": ls[i].Blackhole, "partition": c.Member(i).Partition, "stopped": c.Member(i).Stop}[fault]()
			time.Sleep(30 * time.Second)
			ls[i].Heal()
			c.Member(i).Heal()
			if fault == "stopped" {
				require.NoError(t, c.Member(i).Restart(bounded(t)))
			}
			time.Sleep(30 * time.Second)
			var lines []string
			for _, entry := range log.All() {
				lines = append(lines, fmt.Sprint(entry.Message, " ", entry.ContextMap()["endpoint"]))
			}
			require.Equal(t, []string{"member is unwell " + ls[i].Endpoint(), "member has recovered " + ls[i].Endpoint()}, lines)
		})
	})
}

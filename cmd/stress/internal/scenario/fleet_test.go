package scenario

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"golang.org/x/crypto/bcrypt"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
	"github.com/watchstream/etcdwatch/embedtest"
)

const testClients = 4

// judgeFleet plays a fleet on the scenario's own cluster, but with cheap logins: under
// the race detector each would take a second.
func judgeFleet(t *testing.T, client result.Client, members int, play func(*fleet) error) result.Run {
	t.Helper()
	s, err := named("fleet")
	require.NoError(t, err)
	s.cluster = append(slices.Clone(s.cluster), embedtest.WithMembers(members), embedtest.WithConfig(func(cfg *embed.Config) {
		assert.Equal(t, embed.NewConfig().BcryptCost, cfg.BcryptCost)
		cfg.BcryptCost = uint(bcrypt.MinCost)
	}))
	s.run = func(r *rig) error { return play(newFleet(r)) }

	p := result.Parameters{Prefix: "/", Clients: testClients, Duration: 200, HangTimeout: 1000}
	if client == result.Watchstream {
		p.HangTimeout = 30_000 // it is expected to move, and so never waits this long
	}
	r := newRig(t.Context(), Spec{Client: client, Transport: result.TCP, Parameters: p}, func(result.Progress) {})
	defer r.dismantle()
	return r.conduct(s)
}

// beforeStreams has every client call hook before it opens a stream.
func (f *fleet) beforeStreams(hook func(context.Context, *grpc.ClientConn, clientv3.Config) error) {
	f.newClient = func(cfg clientv3.Config) (*clientv3.Client, error) {
		cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(
			func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				if err := hook(ctx, conn, cfg); err != nil {
					return nil, err
				}
				return open(ctx, desc, conn, method, opts...)
			}))
		return clientv3.New(cfg)
	}
}

func logIn(ctx context.Context, conn *grpc.ClientConn, cfg clientv3.Config) error {
	_, err := pb.NewAuthClient(conn).Authenticate(ctx, &pb.AuthenticateRequest{Name: cfg.Username, Password: cfg.Password})
	return err
}

func TestAStockFleetIsSilentOnAPartitionedMember(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		run := judgeFleet(t, result.Stock, fleetMembers, (*fleet).run)
		require.Equal(t, result.Fail, run.Verdict, run.Reason)
		require.Regexp(t, `^\d watches stayed silent for as long as the partition lasted \(.*\)\. The member served \d\.$`, run.Reason)
		require.Zero(t, run.Lost, "the events came once the member was back")

		f := run.Fleet
		require.Equal(t, 2*testClients, f.Open.Logins, "one for each client and one for its stream")
		require.Zero(t, f.Quiet.Logins)
		require.Zero(t, *f.IdleRate)
		require.GreaterOrEqual(t, f.Drop.Logins, testClients)
		require.Zero(t, f.Drop.Silent)
		require.Greater(t, f.Partition.Hit, testClients/fleetMembers)
		require.Equal(t, f.Partition.Hit, f.Partition.Silent)
		require.EqualValues(t, f.Open.Logins+f.Drop.Logins+f.Partition.Logins, run.Timeline.Logins[len(run.Timeline.Logins)-1].Value)
		require.True(t, slices.ContainsFunc(run.Timeline.Overdue, func(p result.Point) bool { return p.Value > 500 }))
	})
}

func TestAWatchstreamFleetLeavesAPartitionedMember(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		run := judgeFleet(t, result.Watchstream, fleetMembers, func(f *fleet) error {
			require.NoError(t, f.open())
			return f.partition()
		})
		require.Equal(t, result.Pass, run.Verdict, run.Reason)
		require.Positive(t, run.Fleet.Partition.Hit)
		require.Zero(t, run.Fleet.Partition.Silent)
		require.Equal(t, 2*testClients, run.Delivered)
	})
}

func TestAFleetThatAsksTooMuchFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		run := judgeFleet(t, result.Stock, 1, func(f *fleet) error {
			f.beforeStreams(func(ctx context.Context, conn *grpc.ClientConn, cfg clientv3.Config) error {
				if err := logIn(ctx, conn, cfg); err != nil {
					return err
				}
				return logIn(ctx, conn, cfg)
			})
			require.NoError(t, f.open())
			f.rig.probes.repeat(10*time.Millisecond, func(time.Duration) error {
				return f.clients[0].client.Load().RequestProgress(f.rig.life)
			})
			require.NoError(t, f.idle())
			require.NoError(t, f.rig.probes.dismiss("the requests did not end"))
			return f.drop()
		})
		require.Equal(t, result.Fail, run.Verdict, run.Reason)
		require.Regexp(t, `^An idle client made .* the limit is 2\.5\. A client logged in \d times after the drop, and the limit is 2\.$`, run.Reason)
	})
}

func TestAFleetThatDoesNotComeBackFails(t *testing.T) {
	for reason, stall := range map[string]func(context.Context, *grpc.ClientConn, clientv3.Config){
		"4 watches had not come back": func(ctx context.Context, _ *grpc.ClientConn, _ clientv3.Config) { <-ctx.Done() },
		"more than 10 for each client": func(ctx context.Context, conn *grpc.ClientConn, cfg clientv3.Config) {
			for ctx.Err() == nil {
				_ = logIn(ctx, conn, cfg)    // it is tried again either way
				time.Sleep(time.Millisecond) // a failure may take no virtual time
			}
		},
	} {
		t.Run(reason, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var dropped atomic.Bool
				run := judgeFleet(t, result.Stock, 1, func(f *fleet) error {
					f.beforeStreams(func(ctx context.Context, conn *grpc.ClientConn, cfg clientv3.Config) error {
						if dropped.Load() {
							stall(ctx, conn, cfg)
						}
						return ctx.Err()
					})
					require.NoError(t, f.open())
					dropped.Store(true)
					err := f.drop()
					require.NoError(t, f.rig.direct.Close(), "as if the server were too busy to answer")
					return err
				})
				require.Equal(t, result.Fail, run.Verdict, run.Reason)
				require.Contains(t, run.Reason, reason)
				require.Equal(t, testClients, run.Fleet.Drop.Silent)
				require.Equal(t, testClients, run.Lost)
			})
		})
	}
}

func TestAMeterCountsRequestsAndOnlyTheLoginsThatAreSent(t *testing.T) {
	var m meter
	var token atomic.Pointer[string]
	cache := func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		login, ok := reply.(*pb.AuthenticateResponse)
		if cached := token.Load(); ok && cached != nil {
			login.Token = *cached
			return nil
		}
		err := invoke(ctx, method, req, reply, conn, opts...)
		if ok && err == nil {
			token.Store(&login.Token)
		}
		return err
	}
	cli, err := embedtest.Start(t, embedtest.WithAuth()).NewClient(func(cfg *clientv3.Config) {
		cfg.DialOptions = append(m.dialOptions(), grpc.WithChainUnaryInterceptor(cache))
	})
	require.NoError(t, err)
	events := cli.Watch(t.Context(), "key")
	_, err = cli.Put(t.Context(), "key", "")
	require.NoError(t, err)
	require.Len(t, (<-events).Events, 1)

	require.EqualValues(t, 1, m.logins.Load(), "the stream's login was answered from the cache")
	require.EqualValues(t, 3, m.requests.Load(), "a login, a create and a put")
	require.Zero(t, m.loggingIn.Load())
}

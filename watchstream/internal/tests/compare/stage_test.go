package compare

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

const (
	user     = "app"
	password = "app-password"
	tokenTTL = 8 * time.Second

	slowLinkRate = 16 << 10 // bytes a second

	// settleTime lets the cluster elect a leader after the last step.
	settleTime = 4 * time.Second
	// catchUpTime is how long a watch has to deliver the last write. It covers gRPC's backoff after the longest fault.
	catchUpTime = 90 * time.Second
)

// A stage is a cluster and its clients, on which one schedule is played.
type stage struct {
	t        *testing.T
	schedule schedule
	began    time.Time

	cluster  *embedtest.Cluster
	members  map[role]*embedtest.Member
	links    map[role]*embedtest.Link // all clients but the operator's go through these
	ledger   *ledger
	operator *operator

	stock *client
	ours  []*client
	// witnesses are stock clients of one member each. They show what stock would have met with the worst luck.
	witnesses []*client

	took        time.Duration
	finalValues map[string]string
}

// play runs a schedule inside a bubble, and returns when all that was recorded has stopped changing.
func play(t *testing.T, plan schedule) *stage {
	s := &stage{t: t, schedule: plan, ledger: newLedger()}
	s.startCluster()
	s.operator = newOperator(t, s.cluster, plan)

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	s.began = time.Now()
	s.startClients(ctx)

	var background, steps sync.WaitGroup
	trickling, stopTrickle := context.WithCancel(ctx)
	background.Go(func() { s.operator.trickle(trickling) })
	for _, step := range plan.steps {
		steps.Go(func() {
			time.Sleep(step.at - s.now())
			s.perform(ctx, step)
		})
	}
	steps.Wait()
	time.Sleep(settleTime)
	stopTrickle()
	background.Wait()

	s.operator.writeEveryKey(ctx)
	s.awaitWatches()
	s.finalValues, s.took = s.operator.readAll(ctx), s.now()
	for _, c := range s.clients() {
		_, lockExists := s.finalValues[c.lease.lockKey]
		c.lease.conclude(s.took, lockExists)
	}
	stop()
	for _, c := range s.clients() {
		c.running.Wait()
	}
	return s
}

func (s *stage) now() time.Duration { return time.Since(s.began) }

func (s *stage) contestants() []*client { return append([]*client{s.stock}, s.ours...) }

func (s *stage) clients() []*client { return slices.Concat(s.contestants(), s.witnesses) }

func (s *stage) startCluster() {
	opts := []embedtest.Option{embedtest.WithMembers(len(roles)), embedtest.WithConfig(func(cfg *embed.Config) {
		cfg.GRPCAdditionalServerOptions = []grpc.ServerOption{grpc.StatsHandler(s.ledger)}
	})}
	switch s.schedule.tokens {
	case simpleTokens:
		opts = append(opts, embedtest.WithSimpleTokens(tokenTTL))
	case jwtTokens:
		opts = append(opts, embedtest.WithJWT(tokenTTL))
	case noTokens:
	}
	s.cluster = embedtest.Start(s.t, opts...)
	if s.schedule.tokens != noTokens {
		require.NoError(s.t, s.cluster.AddUser(s.t.Context(), user, password, "/"))
	}

	first, err := s.cluster.Leader(s.t.Context())
	require.NoError(s.t, err)
	rest := slices.DeleteFunc(s.cluster.Members(), func(m *embedtest.Member) bool { return m == first })
	s.members = map[role]*embedtest.Member{home: rest[0], follower: rest[1], leader: first}
	s.links = map[role]*embedtest.Link{}
	for r, m := range s.members {
		s.links[r], err = m.NewLink()
		require.NoError(s.t, err)
	}
}

// startClients holds up the other links while the contestants start, so that their streams open at home.
// That takes milliseconds, which is too short to count as a fault.
func (s *stage) startClients(ctx context.Context) {
	var endpoints []string
	for _, r := range roles {
		endpoints = append(endpoints, s.links[r].Endpoint())
		s.witnesses = append(s.witnesses, s.connect(ctx, "stock on "+string(r), clientv3.New, s.links[r].Endpoint()))
	}
	for _, r := range []role{follower, leader} {
		s.links[r].Blackhole()
		defer s.links[r].Heal()
	}
	s.stock = s.connect(ctx, "stock", clientv3.New, endpoints...)
	s.ours = []*client{
		s.connect(ctx, "New", withNew, endpoints...),
		s.connect(ctx, "NewClient", withNewClient, endpoints...),
		s.connect(ctx, throughProxy, clientv3.New, proxy.Start(s.t, endpoints, serve.ProxyConfig{}).Endpoint),
	}
	for _, c := range s.contestants() {
		c.openWatches(ctx, s.t, s.members[home].ID())
	}
}

const throughProxy = "stock through the proxy"

func withNew(cfg clientv3.Config) (*clientv3.Client, error) {
	cli, err := clientv3.New(cfg)
	if err != nil {
		return nil, err
	}
	watcher, err := watchstream.New(cli)
	if err != nil {
		_ = cli.Close()
		return nil, err
	}
	_ = cli.Watcher.Close() // the stock one, which has no watch to fail
	cli.Watcher = watcher
	return cli, nil
}

func withNewClient(cfg clientv3.Config) (*clientv3.Client, error) { return watchstream.NewClient(cfg) }

func (s *stage) connect(ctx context.Context, name string, dial func(clientv3.Config) (*clientv3.Client, error), endpoints ...string) *client {
	cfg := s.cluster.ClientConfig()
	cfg.Endpoints = endpoints
	cfg.DialOptions = append(cfg.DialOptions, signAs(name))
	if s.schedule.tokens != noTokens {
		cfg.Username, cfg.Password = user, password
	}
	cli, err := dial(cfg)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = cli.Close() })

	c := &client{name: name, etcd: cli, now: s.now}
	c.openSessions(ctx, s.t)
	return c
}

// perform returns when the step is over.
func (s *stage) perform(ctx context.Context, step step) {
	member, link := s.members[step.on], s.links[step.on]
	switch step.action {
	case pauseLink:
		link.Blackhole()
		defer link.Heal()
	case slowLink:
		link.SetRate(slowLinkRate)
		defer link.SetRate(0)
	case pauseMember:
		link.Blackhole()
		defer link.Heal()
		member.Partition()
		defer member.Heal()
	case partition:
		member.Partition()
		defer member.Heal()
	case mute:
		member.Mute()
		defer member.Heal()
	case lag:
		member.Lag(step.lasts)
		defer member.Lag(0)
	case holdStore:
		member.HoldStore()
		defer member.Heal()
	case restart:
		member.Stop()
		defer func() { assert.NoError(s.t, member.Restart(ctx)) }()
	case compact:
		s.operator.compact(ctx)
	case changePassword:
		s.operator.setPassword(ctx, "another-password")
		defer s.operator.setPassword(ctx, password)
	case snapshot:
		s.operator.takeSnapshot(ctx)
	case restore:
		s.operator.restore(ctx)
	case flood:
		s.operator.write(ctx, floodKey, step.writes, floodValueSize)
	case writeIdleKey:
		s.operator.write(ctx, idleKey, 1, 0)
	case makeCalls:
		s.onEveryClient(func(c *client) { c.makeCalls(ctx, step.lasts) })
	case lockNames:
		s.onEveryClient(func(c *client) { c.lockNames(ctx) })
	case readLarge:
		s.onEveryClient(func(c *client) { c.readLarge(ctx) })
	}
	time.Sleep(step.end() - s.now())
}

func (s *stage) onEveryClient(work func(*client)) {
	var working sync.WaitGroup
	for _, c := range s.clients() {
		working.Go(func() { work(c) })
	}
	working.Wait()
}

// awaitWatches waits until every watch has ended or has its last event, or its time is up.
func (s *stage) awaitWatches() {
	ctx, cancel := context.WithTimeout(s.t.Context(), catchUpTime)
	defer cancel()
	for _, c := range s.contestants() {
		for _, w := range c.watches {
			close(w.hurry)
		}
	}
	for _, c := range s.contestants() {
		for _, w := range c.watches {
			select {
			case <-w.done:
			case <-ctx.Done():
			}
		}
	}
}

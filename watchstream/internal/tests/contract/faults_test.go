package contract

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
)

// What the documentation promises with default options.
const (
	healingTime = 5 * time.Second
	// noticeTime is for a stall that has no remedy, and for a rollback.
	noticeTime = 8 * time.Second
)

// quietSpell is long enough for every periodic check to have run.
const quietSpell = 15 * time.Second

// within fails the test if the function that it returns is called too late.
func within(t *testing.T, limit time.Duration) (done func()) {
	start := time.Now()
	return func() {
		t.Helper()
		t.Logf("it took %v", time.Since(start).Round(100*time.Millisecond))
		require.Less(t, time.Since(start), limit)
	}
}

// noSplitVotes staggers the members' starts, and so their ticks. In virtual time they would otherwise
// tick at the very same instants, and often split their vote. No member is better until one leads, so
// a test that times the way out of a partition needs the first election to succeed.
var noSplitVotes = embedtest.WithConfig(func(*embed.Config) { time.Sleep(23 * time.Millisecond) })

// changes records what a state handler is told.
type changes struct {
	mu   sync.Mutex
	seen []watchstream.StateChange
}

func (c *changes) option() watchstream.Option {
	return watchstream.WithStateHandler(func(change watchstream.StateChange) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.seen = append(c.seen, change)
	})
}

func (c *changes) all() []watchstream.StateChange {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.seen)
}

// await waits for the states so far to be those named.
func (c *changes) await(t *testing.T, want string) {
	t.Helper()
	var got []string
	eventually(t, "the states "+want, func() bool {
		got = got[:0]
		for _, change := range c.all() {
			got = append(got, change.State.String())
		}
		return len(got) >= len(strings.Fields(want))
	})
	require.Equal(t, want, strings.Join(got, " "))
}

// withAndWithoutAuth matters because a stream logs in through the client's balancer.
func withAndWithoutAuth(t *testing.T, test func(t *testing.T, opts ...embedtest.Option)) {
	t.Parallel()
	for name, opts := range map[string][]embedtest.Option{"plain": nil, "auth": {embedtest.WithAuth(), embedtest.WithTLS()}} {
		inBubble(t, name, func(t *testing.T) {
			test(t, opts...)
		})
	}
}

// watchOnMember opens a watch, with its Created notice read, and returns its member.
func watchOnMember(t *testing.T, c *embedtest.Cluster, w clientv3.Watcher, key string) (clientv3.WatchChan, *embedtest.Member) {
	t.Helper()
	ch := w.Watch(t.Context(), key, clientv3.WithCreatedNotify())
	id := next(t, ch).Header.MemberId
	i := slices.IndexFunc(c.Members(), func(m *embedtest.Member) bool { return m.ID() == id })
	return ch, c.Member(i)
}

// clientBeside returns a client of every member but m.
func clientBeside(t *testing.T, c *embedtest.Cluster, m *embedtest.Member) *clientv3.Client {
	t.Helper()
	cli, err := c.NewClient(embedtest.Via(slices.DeleteFunc(c.Endpoints(), func(ep string) bool { return ep == m.Endpoint() })...))
	require.NoError(t, err)
	return cli
}

func TestADeadLinkIsLeftForAnother(t *testing.T) {
	withAndWithoutAuth(t, func(t *testing.T, opts ...embedtest.Option) {
		c := embedtest.Start(t, opts...)
		a, b := newLink(t, c.Member(0).Endpoint()), newLink(t, c.Member(0).Endpoint())
		var states changes
		cli, w := connect(t, c, via(a.Endpoint(), b.Endpoint()), states.option())
		ch := w.Watch(t.Context(), "/k")
		expect(t, ch, put(t, c.Client(), "/k", ""))
		states.await(t, "connected")
		if states.all()[0].Endpoint == b.Endpoint() {
			a, b = b, a
		}

		a.Blackhole()
		healed := within(t, healingTime)
		expect(t, ch, put(t, c.Client(), "/k", ""), put(t, c.Client(), "/k", ""))
		healed()
		states.await(t, "connected stalled reconnecting connected")
		require.Equal(t, b.Endpoint(), states.all()[3].Endpoint)
		require.Zero(t, w.Stats().StalledStreams)

		// The balancer still has the dead link in rotation, and gives it to new streams.
		healed = within(t, healingTime)
		var fresh []<-chan clientv3.WatchChan
		for i := range 4 {
			fresh = append(fresh, opening(withTenant(t.Context(), i), cli, fmt.Sprint("/fresh/", i)))
		}
		for i, opened := range fresh {
			ch, _ := await(t, opened)
			expect(t, ch, put(t, c.Client(), fmt.Sprint("/fresh/", i), ""))
		}
		healed()
	})
}

func TestAForgottenConnectionIsReplacedOnTheOnlyEndpoint(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		link := newLink(t, c.Member(0).Endpoint())
		cli, err := c.NewClient(embedtest.Via(link.Endpoint()))
		require.NoError(t, err)
		w, err := watchstream.New(cli) // not installed, so that only the connection tells it of Close
		require.NoError(t, err)
		ch := w.Watch(t.Context(), "/k")

		link.Freeze()
		healed := within(t, healingTime)
		expect(t, ch, put(t, c.Client(), "/k", ""))
		healed()

		require.NoError(t, cli.Close())
		require.True(t, clientv3.IsConnCanceled(ending(t, ch)))
	})
}

func TestAPartitionedMemberIsLeft(t *testing.T) {
	withAndWithoutAuth(t, func(t *testing.T, opts ...embedtest.Option) {
		c := embedtest.Start(t, append(opts, embedtest.WithMembers(3), noSplitVotes)...)
		_, w := connect(t, c, nil)
		ch, member := watchOnMember(t, c, w, "/k")
		majority := clientBeside(t, c, member)
		expect(t, ch, put(t, majority, "/k", ""))

		member.Partition()
		healed := within(t, healingTime)
		expect(t, ch, putSomehow(t, majority), putSomehow(t, majority))
		healed()
	})
}

func TestAPartitionedMemberIsLeftWhileNothingIsWritten(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), noSplitVotes)
		_, w := connect(t, c, nil)
		_, member := watchOnMember(t, c, w, "/k")
		member.Partition()
		healed := within(t, healingTime)
		eventually(t, "a move", func() bool { return w.Stats().Reconnects > 0 })
		healed()
		_, now := watchOnMember(t, c, w, "/other")
		require.NotEqual(t, member.ID(), now.ID())
	})
}

func TestAMemberThatStaysBehindIsLeft(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		_, w := connect(t, c, nil)
		ch, member := watchOnMember(t, c, w, "/k")
		majority := clientBeside(t, c, member)
		member.Lag(time.Minute)
		healed := within(t, healingTime)
		expect(t, ch, putSomehow(t, majority))
		healed()
	})
}

func TestALearnerIsSkipped(t *testing.T) {
	withAndWithoutAuth(t, func(t *testing.T, opts ...embedtest.Option) {
		c := embedtest.Start(t, opts...)
		learner, err := c.AddLearner(bounded(t))
		require.NoError(t, err)
		for i, met := 0, 0; met < 2; i++ {
			require.Less(t, i, 200, "no stream met the learner")
			cli, err := c.NewClient(embedtest.Via(c.Member(0).Endpoint()))
			require.NoError(t, err)
			cli.SetEndpoints(learner.Endpoint(), c.Member(0).Endpoint())
			w := install(t, cli) // its first stream does not wait for the checks
			ch, _ := await(t, opening(t.Context(), w, "/k"))
			expect(t, ch, put(t, c.Client(), "/k", ""))
			met += int(w.Stats().Reconnects)
			require.NoError(t, cli.Close())
		}
	})
}

func TestWithNowhereToGoAStreamSaysSoAndKeepsTrying(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*embedtest.Member, *embedtest.Link) (heal func() error){
		"dead link": func(_ *embedtest.Member, l *embedtest.Link) func() error {
			l.Blackhole()
			return func() error { l.Heal(); return nil }
		},
		"partition": func(m *embedtest.Member, _ *embedtest.Link) func() error {
			m.Partition()
			return func() error { m.Heal(); return nil }
		},
		"stopped": func(m *embedtest.Member, _ *embedtest.Link) func() error {
			m.Stop()
			return func() error { return m.Restart(context.Background()) }
		},
	} {
		inBubble(t, name, func(t *testing.T) {
			c := embedtest.Start(t, embedtest.WithMembers(3), noSplitVotes)
			link, majority := newLink(t, c.Member(0).Endpoint()), clientBeside(t, c, c.Member(0))
			core, logs := observer.New(zap.InfoLevel)
			_, w := connect(t, c, []embedtest.ClientOption{
				embedtest.Via(link.Endpoint()), func(cfg *clientv3.Config) { cfg.Logger = zap.New(core) },
			})
			ch := w.Watch(t.Context(), "/k")

			heal := fault(c.Member(0), link)
			noticed := within(t, noticeTime)
			rev := putSomehow(t, majority)
			eventually(t, "a warning", func() bool { return logs.FilterMessage("watch stream stalled").Len() == 1 })
			noticed()
			require.Equal(t, 1, w.Stats().StalledStreams)

			require.NoError(t, heal())
			expect(t, ch, rev)
			eventually(t, "the all-clear", func() bool { return w.Stats().StalledStreams == 0 })
		})
	}
}

func TestARollbackOrAReplacementEndsWatches(t *testing.T) {
	t.Parallel()
	for _, fault := range []string{"restore", "replace"} {
		t.Run(fault, func(t *testing.T) {
			withAndWithoutAuth(t, func(t *testing.T, opts ...embedtest.Option) {
				c := embedtest.Start(t, opts...)
				put(t, c.Client(), "/k", "")
				snapshot, err := c.Snapshot(bounded(t))
				require.NoError(t, err)
				_, w := connect(t, c, nil)
				ch, idle := w.Watch(t.Context(), "/k"), w.Watch(t.Context(), "/idle")
				for range 19 {
					expect(t, ch, put(t, c.Client(), "/k", ""))
				}

				if fault == "restore" {
					require.NoError(t, c.Restore(bounded(t), snapshot))
				} else {
					require.NoError(t, c.Replace(bounded(t)))
				}
				noticed := within(t, noticeTime)
				require.ErrorIs(t, ending(t, ch), watchstream.ErrClusterChanged)
				require.ErrorIs(t, ending(t, idle), watchstream.ErrClusterChanged)
				noticed()
				expect(t, w.Watch(t.Context(), "/k"), put(t, c.Client(), "/k", ""))
			})
		})
	}
}

func TestAWatchThatWaitedThroughAReplacementDoesNotKeepItsRevision(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t)
		_, w := connect(t, c, nil)
		old, rev := w.Watch(t.Context(), "/k"), put(t, c.Client(), "/k", "")
		expect(t, old, rev)
		c.Member(0).Stop()
		fromRevision, fromNow := opening(t.Context(), w, "/k", clientv3.WithRev(rev+1)), opening(t.Context(), w, "/k")
		eventually(t, "the calls", func() bool { return w.Stats().Watches == 3 })

		require.NoError(t, c.Replace(bounded(t)))
		ch, _ := await(t, fromRevision)
		require.ErrorIs(t, ending(t, ch), watchstream.ErrClusterChanged)
		ch, _ = await(t, fromNow)
		expect(t, ch, put(t, c.Client(), "/k", ""))
	})
}

func TestALaggingMemberIsNoRollback(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3))
		lagging := c.Member(0)
		majority := clientBeside(t, c, lagging)
		lagging.Lag(2 * time.Second)
		cli, w := connect(t, c, via(c.Member(1).Endpoint()))
		ch := w.Watch(t.Context(), "/k")
		expect(t, ch, putSomehow(t, majority))

		cli.SetEndpoints(lagging.Endpoint())
		require.NoError(t, c.Member(1).Restart(bounded(t)))
		expect(t, ch, putSomehow(t, majority))
		require.Positive(t, w.Stats().Reconnects)
	})
}

func TestAnIdleWatchSurvivesCompactionAndAReconnect(t *testing.T) {
	t.Parallel()
	for name, opts := range map[string][]watchstream.Option{"default": nil, "off": {watchstream.WithCursorRefresh(0)}} {
		inBubble(t, name, func(t *testing.T) {
			c := embedtest.Start(t)
			link := newLink(t, c.Member(0).Endpoint())
			_, w := connect(t, c, via(link.Endpoint()), opts...)
			ch := w.Watch(t.Context(), "/quiet")
			for range 5 {
				put(t, c.Client(), "/other", "")
			}
			time.Sleep(10 * time.Second) // the promise is about this much time, and nothing shows the refresh
			compact(t, c)
			link.Drop()
			if name == "off" {
				requireSame(t, rpctypes.ErrCompacted, ending(t, ch))
				return
			}
			expect(t, ch, put(t, c.Client(), "/quiet", ""))
		})
	}
}

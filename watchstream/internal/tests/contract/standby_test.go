package contract

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/tests/proxy"
	"github.com/watchstream/etcdwatch/watchstream/serve"
)

const (
	// standbyDelay is the longest that a committed event may wait under WithStandby.
	standbyDelay = 100 * time.Millisecond
	// standbySearch is how long it may take to replace a faulty member.
	standbySearch = 10 * time.Second
)

// withStandby is a watch on two members of three. Its key is the only one that is written.
type withStandby struct {
	t       *testing.T
	cluster *embedtest.Cluster
	links   links
	watcher *watchstream.Watcher
	ch      clientv3.WatchChan
	// delivered is the revision of the latest event, and longestWait the most that any has waited.
	delivered   int64
	longestWait time.Duration
}

func watchWithStandby(t *testing.T, m maker) *withStandby {
	c := embedtest.Start(t, embedtest.WithMembers(3), noSplitVotes)
	x := &withStandby{t: t, cluster: c, links: linksTo(t, c, 3), delivered: put(t, c.Client(), "/k", "")}
	cfg, from := configOf(c, x.links.option), clientv3.WithRev(x.delivered+1)
	if m == throughOurProxy {
		front := proxy.Start(t, cfg.Endpoints, serve.ProxyConfig{}, watchstream.WithStandby())
		cfg.Endpoints, x.watcher = []string{front.Endpoint}, front.Watcher
		x.ch = byStock.client(t, cfg).Watch(t.Context(), "/k", from)
	} else {
		x.watcher = watcherOf(m.client(t, cfg, watchstream.WithStandby()))
		x.ch = x.watcher.Watch(t.Context(), "/k", from)
	}
	eventually(t, "a standby", func() bool { return len(x.members()) == 2 })
	return x
}

// members returns the indexes of the watch's member and of its standby, as far as it has them.
func (x *withStandby) members() (indexes []int) {
	for info := range x.watcher.Watches() {
		if info.Member != "" {
			require.NotEqual(x.t, info.Member, info.StandbyMember)
			indexes = append(indexes, x.links.index(x.t, info.Member))
		}
		if info.StandbyMember != "" {
			indexes = append(indexes, x.links.index(x.t, info.StandbyMember))
		}
	}
	return indexes
}

// makeLeader has the member lead, so that its fault also brings an election.
func (x *withStandby) makeLeader(i int) {
	leader, err := x.cluster.Leader(bounded(x.t))
	require.NoError(x.t, err)
	require.NoError(x.t, leader.Server().MoveLeader(bounded(x.t), leader.ID(), x.cluster.Member(i).ID()))
}

// writeAndExpect commits a write, and requires each event up to it to come once and in time. There may be
// several, since a write that times out in an election can still be committed.
func (x *withStandby) writeAndExpect(writer clientv3.KV) {
	var written int64
	eventually(x.t, "a write", func() bool {
		ctx, cancel := context.WithTimeout(x.t.Context(), 200*time.Millisecond)
		defer cancel()
		resp, err := writer.Put(ctx, "/k", "")
		if err == nil {
			written = resp.Header.Revision
		}
		return err == nil
	})
	committed := time.Now()
	for x.delivered < written {
		resp := next(x.t, x.ch)
		require.NoError(x.t, resp.Err())
		for _, ev := range resp.Events {
			x.delivered++
			require.Equal(x.t, x.delivered, ev.Kv.ModRevision)
		}
	}
	x.longestWait = max(x.longestWait, time.Since(committed))
	require.LessOrEqual(x.t, x.longestWait, standbyDelay, "revision %d, on members %v", written, x.members())
}

// writeUntil writes ten times a second until done, and for a second more.
func (x *withStandby) writeUntil(writer clientv3.KV, what string, done func() bool) {
	began := time.Now()
	for more := 10; more > 0; time.Sleep(100 * time.Millisecond) {
		x.writeAndExpect(writer)
		if done() {
			more--
		}
		require.Less(x.t, time.Since(began), standbySearch, "waiting for %s, on members %v", what, x.members())
	}
}

var standbyFaults = map[string]func(x *withStandby, member int){
	"dead link": func(x *withStandby, i int) { x.links[i].Blackhole() },
	"partition": func(x *withStandby, i int) { x.cluster.Member(i).Partition() },
	"lag":       func(x *withStandby, i int) { x.cluster.Member(i).Lag(time.Minute) },
	"crash":     func(x *withStandby, i int) { x.cluster.Member(i).Stop() },
}

// surviveTwoFaults has a fault hit the first or second of the watch's members. Once that is replaced, and
// while the fault lasts, it cuts the link to the other, which leaves only the new standby.
func (x *withStandby) surviveTwoFaults(fault func(*withStandby, int), which int) {
	before := x.members()
	victim, survivor := before[which], before[1-which]
	writer, err := x.cluster.NewClient(embedtest.Via(x.cluster.Member(survivor).Endpoint()))
	require.NoError(x.t, err)
	x.writeAndExpect(writer)

	fault(x, victim)
	x.writeUntil(writer, "another standby", func() bool {
		now := x.members()
		return len(now) == 2 && !slices.Contains(now, victim)
	})
	x.links[survivor].Blackhole()
	x.writeUntil(writer, "the last member to take over", func() bool {
		now := x.members()
		return len(now) > 0 && now[0] != victim && now[0] != survivor
	})
	require.Empty(x.t, x.ch, "an event came twice")
	x.t.Logf("the longest wait was %v", x.longestWait)
}

func TestWithAStandbyNoFaultOfOneMemberDelaysAnEvent(t *testing.T) {
	t.Parallel()
	for name, fault := range standbyFaults {
		for which, role := range []string{"member", "standby"} {
			t.Run(name+" of the "+role, func(t *testing.T) {
				t.Parallel()
				eachMaker(t, func(t *testing.T, m maker) {
					x := watchWithStandby(t, m)
					x.makeLeader(x.members()[1-which])
					x.surviveTwoFaults(fault, which)
				})
			})
		}
	}
}

func TestLongWithAStandbyTheLossOfTheLeaderDelaysNoCommittedEvent(t *testing.T) {
	t.Parallel()
	each(t, []string{"partition", "crash"}, func(t *testing.T, name string) {
		eachMaker(t, func(t *testing.T, m maker) {
			x := watchWithStandby(t, m)
			x.makeLeader(x.members()[0])
			x.surviveTwoFaults(standbyFaults[name], 0)
		})
	})
}

func TestAProxyWithAStandbyHidesADeadLinkFromItsClients(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		watchWithStandby(t, throughOurProxy).surviveTwoFaults(standbyFaults["dead link"], 0)
	})
}

// etcd counts the watchers of the whole process, so the test is not parallel.
func TestLongAStandbyDoublesEtcdsWatchersAndLeavesNoneBehind(t *testing.T) {
	for _, m := range ourMakers {
		inBubble(t, string(m), func(t *testing.T) {
			const watches = 20
			c := embedtest.Start(t, embedtest.WithMembers(3))
			w := watcherOf(m.client(t, configOf(c), watchstream.WithStandby()))
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			for i := range watches {
				w.Watch(ctx, fmt.Sprint("/", i))
			}
			require.NoError(t, c.WaitWatchers(bounded(t), 2*watches))
			time.Sleep(time.Minute)
			require.Equal(t, 2*watches, c.Watchers())
			for info := range w.Watches() {
				require.Subset(t, c.Endpoints(), []string{info.Member, info.StandbyMember})
				require.NotEqual(t, info.Member, info.StandbyMember)
			}
			cancel()
			require.NoError(t, c.WaitWatchers(bounded(t), 0))
		})
	}
}

// It counts etcd's watchers too.
func TestLongWithOneMemberAStandbyIsHarmless(t *testing.T) {
	for _, m := range ourMakers {
		inBubble(t, string(m), func(t *testing.T) {
			c := embedtest.Start(t, embedtest.WithJWT(time.Hour))
			watchForAMinute := func(opts ...watchstream.Option) (logins, requests int) {
				sent := new(meter)
				cli := m.client(t, configOf(c, sent.option), opts...)
				ch := cli.Watch(t.Context(), "/k")
				for range 60 {
					time.Sleep(time.Second)
					expect(t, ch, put(t, c.Client(), "/k", ""))
					require.Equal(t, 1, c.Watchers())
					require.Zero(t, watcherOf(cli).Stats().StalledStreams)
				}
				for info := range watcherOf(cli).Watches() {
					require.Equal(t, watchstream.Connected, info.State)
					require.Empty(t, info.StandbyMember)
				}
				require.Zero(t, watcherOf(cli).Stats().Reconnects)
				require.NoError(t, cli.Watcher.Close())
				require.NoError(t, c.WaitWatchers(bounded(t), 0))
				return sent.count("Authenticate"), sent.count("")
			}
			loginsWithout, requestsWithout := watchForAMinute()
			logins, requests := watchForAMinute(watchstream.WithStandby())
			require.Equal(t, loginsWithout, logins)
			require.LessOrEqual(t, requests, requestsWithout*5/4, "checks are jittered")
		})
	}
}

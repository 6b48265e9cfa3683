package contract

import (
	"context"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/embedtest"
)

// TestAPartitionedMemberIsLeft has the same for New.
func TestTheWatchOfANewClientLeavesAPartitionedMember(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		c := embedtest.Start(t, embedtest.WithMembers(3), noSplitVotes)
		var sent meter
		ch, member := watchOnMember(t, c, byNewClient.client(t, configOf(c, sent.option)), "/k")
		majority := clientBeside(t, c, member)
		sent.awaitWorstMoment(t, member.Endpoint())
		member.Partition()
		healed := within(t, healingTime)
		expect(t, ch, putSomehow(t, majority))
		healed()
	})
}

func TestAPartitionedMemberIsLeftOverALongRoundTrip(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithMembers(3), noSplitVotes, embedtest.WithTLS())
		ls := linksTo(t, c, 3)
		for _, l := range ls {
			l.SetDelay(150 * time.Millisecond)
		}
		cli := m.client(t, configOf(c, ls.option))
		ch, member := watchOnMember(t, c, cli, "/k")
		majority := clientBeside(t, c, member)

		member.Partition()
		healed := within(t, healingTime+15*300*time.Millisecond) // the checks, the dial and the new watch
		expect(t, ch, putSomehow(t, majority))
		healed()
		require.Equal(t, uint64(1), watcherOf(cli).Stats().Reconnects)
	})
}

func TestAMemberThatWasMovedToIsLeftWhenItsEndpointIsDropped(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t)
		var sent meter
		ls := linksTo(t, c, 3)
		cli := m.client(t, configOf(c, ls.option, sent.option))
		ch := cli.Watch(t.Context(), t.Name())
		dead := ls[ls.index(t, sent.latest(t, "Watch"))]
		sent.awaitWorstMoment(t, dead.Endpoint())
		dead.Blackhole()
		healed := within(t, healingTime)
		expect(t, ch, put(t, c.Client(), t.Name(), ""))
		healed()

		dropped := sent.latest(t, "Watch")
		cli.SetEndpoints(slices.DeleteFunc(cli.Endpoints(), func(ep string) bool { return ep == dropped })...)
		left := within(t, 10*time.Second)
		eventually(t, "the watch to leave", func() bool {
			to := sent.latest(t, "Watch")
			return to != dropped && to != dead.Endpoint() && watcherOf(cli).Stats().Streams == 1
		})
		eventually(t, "its connection to close", func() bool { return sent.connections.Load() <= m.connections(2) })
		ls[ls.index(t, dropped)].Blackhole()
		stalls := watcherOf(cli).Stats().Stalls
		expect(t, ch, put(t, c.Client(), t.Name(), ""))
		left()
		require.Equal(t, stalls, watcherOf(cli).Stats().Stalls)
	})
}

// The race detector is the judge of this one.
func TestEndpointsMayBeSetBesideChecksAndMoves(t *testing.T) {
	t.Parallel()
	eachMaker(t, func(t *testing.T, m maker) {
		c := embedtest.Start(t, embedtest.WithAuth())
		var sent meter
		ls := linksTo(t, c, 3)
		cfg := configOf(c, ls.option, sent.option)
		cli := m.client(t, cfg)
		ch := cli.Watch(t.Context(), t.Name())

		ctx, cancel := context.WithCancel(t.Context())
		var setter sync.WaitGroup
		defer setter.Wait()
		defer cancel()
		setter.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
				cli.SetEndpoints(cfg.Endpoints...)
			}
		})
		for range 2 {
			ls[ls.index(t, sent.latest(t, "Watch"))].Blackhole()
			expect(t, ch, put(t, c.Client(), t.Name(), ""))
		}
		require.GreaterOrEqual(t, watcherOf(cli).Stats().Reconnects, uint64(2))
	})
}

func TestWithOnlyLearnersAWatchEndsWithEtcdsError(t *testing.T) {
	t.Parallel()
	each(t, []string{"one", "two"}, func(t *testing.T, n string) {
		eachMaker(t, func(t *testing.T, m maker) {
			c := embedtest.Start(t)
			learner, err := c.AddLearner(bounded(t))
			require.NoError(t, err)
			endpoints := map[string][]string{
				"one": {learner.Endpoint()},
				"two": {learner.Endpoint(), newLink(t, learner.Endpoint()).Endpoint()},
			}
			cli := m.client(t, configOf(c, embedtest.Via(endpoints[n]...)))
			refused := within(t, healingTime)
			ch, _ := await(t, opening(t.Context(), cli, "/k"))
			require.ErrorContains(t, ending(t, ch), rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner))
			refused()
		})
	})
}

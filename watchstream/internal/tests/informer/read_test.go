package informer

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// laggingFixture returns three members, of which it writes to the first. The
// last is for the test to lag.
func laggingFixture(t *testing.T) (*fixture, *embedtest.Member) {
	f := newFixture(t, embedtest.Start(t, embedtest.WithMembers(3)))
	f.kv = f.via(stock, 0).KV
	return f, f.cluster.Member(2)
}

func (f *fixture) via(kind watcherKind, member int) *clientv3.Client {
	return f.client(kind, embedtest.Via(f.cluster.Member(member).Endpoint()))
}

// Calico's allocator was told here that the block did not exist.
func TestOnALaggingMemberAReadWaitsForAWriteThatTheWatchLacks(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f, lagging := laggingFixture(t)
		cli := f.via(kind, 2)
		cli.KV = f.kv
		tap := newTap(cli)
		inf := f.start(tap.client())
		f.reach(inf, f.write(put("open", "1")))

		lagging.Lag(time.Hour)
		f.write(put("block", "winner"))
		checks := tap.reads[checkRead].Load()
		read := f.readLater(inf)
		f.until("the read has exhausted progress", func() bool { return tap.reads[checkRead].Load() > checks })
		f.requireTrue(f.read(inf, informer.Stale()), "open=1")
		lagging.Lag(0)
		f.requireTrue(read(), "block=winner", "open=1")
	})
}

func TestOnALaggingMemberEveryAllocatorThatLosesABlockReadsTheWinners(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f, lagging := laggingFixture(t)
		const clients, blocks = 12, 8
		lagging.Lag(20 * time.Millisecond)
		var (
			wg      sync.WaitGroup
			winners [blocks]atomic.Int64
			seen    [clients][blocks]string
		)
		for id := range clients {
			// Every pairing of the members that write, answer barriers and watch.
			writer, cli := f.via(stock, id%2), f.via([]watcherKind{ours, stock}[id/9], id%3)
			cli.KV = f.via(stock, id/3%3).KV
			inf := f.start(cli)
			wg.Go(func() {
				for block := range blocks {
					key := fmt.Sprint(prefix, "block/", block)
					resp, err := writer.Txn(f.ctx).If(clientv3.Compare(clientv3.CreateRevision(key), "=", 0)).
						Then(clientv3.OpPut(key, fmt.Sprint(id))).Commit()
					if !assert.NoError(t, err) {
						return
					}
					if resp.Succeeded {
						winners[block].Store(int64(id))
					}
					kv, found, err := inf.Get(f.ctx, key)
					assert.NoError(t, err)
					assert.True(t, found, "client %d was told that block %d does not exist", id, block)
					seen[id][block] = kv.Value
				}
			})
		}
		wg.Wait()
		for id := range clients {
			for block := range blocks {
				require.Equal(t, fmt.Sprint(winners[block].Load()), seen[id][block], "client %d, block %d", id, block)
			}
		}
	})
}

// announcing is a context that tells when its user is about to wait on it.
type announcing struct {
	context.Context
	once    sync.Once
	waiting *sync.WaitGroup
}

func (a *announcing) Done() <-chan struct{} {
	a.once.Do(a.waiting.Done)
	return a.Context.Done()
}

func TestConcurrentReadsShareABarrierButNeverOneAlreadySent(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		tap := newTap(f.client(ours))
		paused, resume := tap.pause(barrierRead, 1)
		inf := f.start(tap.client())
		early := f.readLater(inf)
		<-paused // etcd has answered, with a revision before the write.

		tap.hold()
		written := f.write(put("a", "1"))
		var waiting, done sync.WaitGroup
		for range 50 {
			waiting.Add(1)
			done.Go(func() {
				s, err := inf.Snapshot(&announcing{Context: f.ctx, waiting: &waiting})
				if assert.NoError(t, err) {
					assert.GreaterOrEqual(t, s.Revision(), written)
				}
			})
		}
		waiting.Wait()
		resume()
		f.until("the second barrier", func() bool { return tap.reads[barrierRead].Load() >= 2 })
		tap.release()
		done.Wait()
		early()
		require.EqualValues(t, 2, tap.reads[barrierRead].Load())
	})
}

// uncheckable never answers a check of the prefix, which leaves only progress.
type uncheckable struct{ clientv3.KV }

func (u uncheckable) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	if clientv3.OpGet(key, opts...).MinModRev() > 0 {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return u.KV.Get(ctx, key, opts...)
}

func TestAQuietPrefixIsReadThroughProgressThatNoOtherWatchSees(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := namespacedFixture(t)
		cli := f.client(kind)
		cli.KV = uncheckable{cli.KV}
		bystander := cli.Watch(clientv3.WithRequireLeader(f.ctx), "bystander")
		inf := f.start(cli)
		// etcd drops a request for progress until the watch has caught up, and no check would end that wait.
		first := f.write(put("a", "1"))
		f.until("the watch delivers", func() bool { return inf.Status().Revision >= first })
		for range 5 {
			written := f.write(elsewhere)
			s := f.read(inf)
			require.GreaterOrEqual(t, s.Revision(), written)
			f.requireTrue(s, "a=1")
		}
		f.write(clientv3.OpPut("bystander", ""))
		require.Len(t, (<-bystander).Events, 1)
	})
}

func TestWaitRevisionWaitsForARevisionThatDoesNotExistYet(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, embedtest.Start(t))
		tap := newTap(f.client(ours))
		inf := f.start(tap.client())
		listed := f.read(inf, informer.Stale()).Revision()
		f.reach(inf, listed)
		require.Zero(t, tap.reads[barrierRead].Load(), "neither call needed etcd")

		reached := make(chan *informer.Snapshot)
		go func() {
			s, err := inf.WaitRevision(f.ctx, listed+2)
			assert.NoError(t, err)
			reached <- s
		}()
		f.until("it has looked", func() bool { return tap.reads[barrierRead].Load() > 0 })
		f.write(put("a", "1"))
		f.write(elsewhere)
		s := <-reached
		require.Equal(t, listed+2, s.Revision())
		f.requireTrue(s, "a=1")
	})
}

func TestReadsAreConsistentThroughGRPCProxy(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := namespacedFixture(t)
		proxy, err := f.cluster.NewProxy()
		require.NoError(t, err)
		t.Cleanup(func() { assert.NoError(t, proxy.Close()) })
		f.requireConsistentReads(f.start(f.client(kind, embedtest.Via(proxy.Endpoint()))))
	})
}

func TestProgressIsNeverRequestedFromServersWhereItCanOvertakeEvents(t *testing.T) {
	t.Parallel()
	for _, server := range []string{"old etcd", "kine"} {
		t.Run(server, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				f := namespacedFixture(t)
				tap := newTap(f.client(stock))
				tap.old, tap.kine = server == "old etcd", server == "kine"
				f.requireConsistentReads(f.start(tap.client()))
				require.Zero(t, tap.progressRequests.Load())
			})
		})
	}
}

func (f *fixture) requireConsistentReads(inf *informer.Informer) {
	for _, step := range []struct {
		op   clientv3.Op
		want []string
	}{
		{elsewhere, nil},
		{put("a", "1"), []string{"a=1"}},
		{put("b", "1"), []string{"a=1", "b=1"}},
		{put("a", "2"), []string{"a=2", "b=1"}},
		{del("a"), []string{"b=1"}},
	} {
		f.write(step.op)
		written := f.write(elsewhere)
		s := f.read(inf)
		require.GreaterOrEqual(f, s.Revision(), written)
		f.requireTrue(s, step.want...)
	}
}

// oldServer returns an informer that holds a=1 and may not use progress.
func oldServer(f *fixture) (*tap, *informer.Informer) {
	f.write(put("a", "1"))
	tap := newTap(f.client(stock))
	tap.old = true
	return tap, f.start(tap.client())
}

func TestWithoutProgressAReadWaitsForAnEventOnItsWay(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		ops  []clientv3.Op
		want []string
	}{
		"update":         {[]clientv3.Op{put("a", "2")}, []string{"a=2"}},
		"delete":         {[]clientv3.Op{del("a")}, nil},
		"delete and add": {[]clientv3.Op{del("a"), put("b", "1")}, []string{"b=1"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				f := namespacedFixture(t)
				tap, inf := oldServer(f)
				tap.hold()
				f.write(c.ops...)
				f.write(elsewhere)
				tap.inject <- f.progressNow() // It has overtaken the event.
				read := f.readLater(inf)
				f.until("the check", func() bool { return tap.reads[checkRead].Load() > 0 })
				tap.release()
				f.requireTrue(read(), c.want...)
			})
		})
	}
}

func TestAKeyThatCameAndWentReachesSubscribersButTakesNoReaderBack(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		tap, inf := oldServer(f)
		sub := f.subscribe(inf)
		sub.next()
		tap.hold()
		f.write(put("brief", "1"))
		f.write(del("brief"))
		f.write(elsewhere)
		read := f.read(inf)
		f.requireTrue(read, "a=1")

		tap.release()
		sub.expect("added brief=1")
		sub.expect("deleted brief=1")
		require.Equal(t, read.Revision(), f.read(inf, informer.Stale()).Revision())
	})
}

func TestProgressThatProvesDishonestIsGivenUp(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		tap := newTap(f.client(ours))
		inf := f.start(tap.client())
		f.until("progress is in use", func() bool {
			f.reach(inf, f.write(elsewhere))
			return tap.progressRequests.Load() > 0
		})
		sub := f.subscribe(inf)
		sub.expect()

		tap.hold()
		written := f.write(put("a", "1"))
		tap.inject <- f.progressNow()
		f.until("it is believed", func() bool { return f.read(inf, informer.Stale()).Revision() >= written })
		tap.release()
		require.True(t, sub.expect("added a=1").Diff)

		requests := tap.progressRequests.Load()
		f.requireTrue(f.reach(inf, f.write(elsewhere)), "a=1")
		require.Equal(t, requests, tap.progressRequests.Load())
	})
}

func TestAReadOutlivesAWatchThatHasGoneSilent(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := namespacedFixture(t)
		tap, inf := oldServer(f)
		tap.lose.Store(true)
		f.write(put("a", "2"))
		f.requireTrue(f.read(inf), "a=2")
	})
}

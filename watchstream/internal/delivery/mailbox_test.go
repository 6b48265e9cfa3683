package delivery

import (
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
)

type testOwner struct {
	shared   *post
	mailbox  mailbox
	room     chan struct{}
	finishes atomic.Int64
	got      []int64
}

func (o *testOwner) post() *post         { return o.shared }
func (o *testOwner) drained()            { o.room <- struct{}{} }
func (o *testOwner) overdue(Unread, int) {}
func (o *testOwner) finished()           { o.finishes.Add(1) }

// batchOf returns a batch with one event for each of n revisions after the given one.
func batchOf(after, n int64) *batch.Batch {
	b := new(batch.Batch)
	for i := range n {
		b.Events = append(b.Events, &mvccpb.Event{Kv: &mvccpb.KeyValue{ModRevision: after + i + 1}})
	}
	return b
}

// Twins race their pumps and their consumers: to refill a backlog as it retires, to be
// refused as it drains, and to end or close it at any point.
func TestEachConsumerGetsAPrefixOfWhatWasPutAndThenTheClose(t *testing.T) {
	for seed := range uint64(1500) {
		rng := rand.New(rand.NewPCG(seed, 0))
		p := &post{budget: budget{limit: []int64{1, 4000, 0}[rng.IntN(3)]}}
		var consumers sync.WaitGroup
		twins := make([]*testOwner, 3)
		for i := range twins {
			o := &testOwner{shared: p, room: make(chan struct{}, 1)}
			twins[i] = o
			ch := o.mailbox.open()
			consumers.Go(func() {
				for r := range ch {
					for _, ev := range r.Events {
						o.got = append(o.got, ev.Kv.ModRevision)
					}
					if r.Canceled {
						o.got = append(o.got, r.CompactRevision)
					}
				}
			})
		}

		var n int64
		for range rng.IntN(12) {
			b := batchOf(n, 1+rng.Int64N(3))
			n += int64(len(b.Events))
			for _, o := range twins {
				if o.mailbox.full(true) {
					<-o.room
				}
				o.mailbox.put(o, b, 0)
			}
			if rng.IntN(3) == 0 {
				runtime.Gosched()
			}
		}
		ends, closes := seed%3 != 0, seed%3 != 1
		for _, o := range twins {
			if ends {
				o.mailbox.end(o, func() (clientv3.WatchResponse, bool) {
					return clientv3.WatchResponse{Canceled: true, CompactRevision: n + 1}, true
				})
			}
			if closes {
				o.mailbox.close()
			}
		}
		consumers.Wait()
		p.goroutines.Wait()

		for _, o := range twins {
			for i, v := range o.got {
				require.Equal(t, int64(i+1), v, "seed %d", seed)
			}
			if !closes {
				require.Len(t, o.got, int(n)+1, "seed %d", seed)
			}
			if ends {
				require.Equal(t, int64(1), o.finishes.Load(), "seed %d", seed)
			}
		}
		require.Zero(t, p.budget.used.Load(), "seed %d", seed)
		require.Zero(t, p.budget.backlogs.Load(), "seed %d", seed)
	}
}

func TestAResponseCountsUntilItIsTakenFromTheChannel(t *testing.T) {
	p := new(post)
	o := &testOwner{shared: p}
	ch := o.mailbox.open()
	b := batchOf(0, 100)
	o.mailbox.put(o, b, 0)
	p.budget.recount(1)
	require.Greater(t, p.budget.used.Load(), b.Size(), "the batch and its copy")

	<-ch
	p.budget.recount(1)
	require.Zero(t, p.budget.used.Load())
	require.Nil(t, o.mailbox.backlog.Load())
}

func TestTwinsThatFallBehindTogetherHoldNothingForEachBatch(t *testing.T) {
	const twins, batches = 100, 200
	p := new(post)
	owners := make([]*testOwner, twins)
	for i := range owners {
		owners[i] = &testOwner{shared: p}
		owners[i].mailbox.open()
	}
	for n := range int64(batches) {
		b := batchOf(n, 1)
		for _, o := range owners {
			o.mailbox.put(o, b, 0)
		}
	}
	require.Less(t, p.budget.used.Load(), twins*batches*runSize/4)
	for _, o := range owners {
		o.mailbox.close()
	}
	p.goroutines.Wait()
}

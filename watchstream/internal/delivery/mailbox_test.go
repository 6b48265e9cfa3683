package delivery

import (
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
)

type owner struct {
	sync.WaitGroup
	budget   *Budget
	drained  chan struct{}
	finished atomic.Int64
}

func (o *owner) Budget() *Budget { return o.budget }
func (o *owner) Drained()        { o.drained <- struct{}{} }
func (o *owner) Finished()       { o.finished.Add(1) }

// The owner races the pump and the consumer: to refill a backlog as it retires, to be
// refused as it drains, and to end or close it at any point.
func TestTheConsumerGetsAPrefixOfWhatWasPutAndThenTheClose(t *testing.T) {
	for seed := range uint64(2000) {
		rng := rand.New(rand.NewPCG(seed, 0))
		o := &owner{budget: NewBudget(3), drained: make(chan struct{}, 1)}
		var m Mailbox
		ch := m.Open()
		var got []int64
		var consumer sync.WaitGroup
		consumer.Go(func() {
			for r := range ch {
				got = append(got, r.CompactRevision)
			}
		})

		n := rng.Int64N(20)
		for i := range n {
			r := clientv3.WatchResponse{CompactRevision: i}
			for !m.Offer(&r) && !m.Queue(o, &r, Cost{Own: 1}) {
				<-o.drained
			}
			if rng.IntN(3) == 0 {
				runtime.Gosched()
			}
		}
		ends, closes := seed%3 != 0, seed%3 != 1
		if ends {
			m.End(o, func() (clientv3.WatchResponse, bool) { return clientv3.WatchResponse{CompactRevision: n}, true })
		}
		if closes {
			m.Close()
		}
		consumer.Wait()
		o.Wait()

		for i, v := range got {
			require.Equal(t, int64(i), v, "seed %d", seed)
		}
		if !closes {
			require.Len(t, got, int(n)+1, "seed %d", seed)
		}
		if ends {
			require.Equal(t, int64(1), o.finished.Load(), "seed %d", seed)
		}
		require.Zero(t, o.budget.Used(), "seed %d", seed)
		require.LessOrEqual(t, o.budget.Peak(), int64(3), "seed %d", seed)
	}
}

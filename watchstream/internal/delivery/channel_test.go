package delivery

import (
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Senders race consumers: to refill a backlog as it is freed, to be refused as it drains, and to end or
// close it at any point.
func TestEachConsumerGetsAPrefixOfWhatWasDeliveredAndThenTheClose(t *testing.T) {
	for seed := range uint64(600) {
		synctest.Test(t, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(seed, 0))
			r := newRig(t, []int64{1, 4000, 0}[rng.IntN(3)], []int{3, maxFlushed + 3}[rng.IntN(2)])
			got := make([][]int64, len(r.watches))
			var consumers sync.WaitGroup
			for i, w := range r.watches {
				consumers.Go(func() { got[i] = w.readAll() })
			}

			var want []int64
			for range rng.IntN(12) {
				b := r.nextBatch(1+rng.IntN(3), 0)
				for _, ev := range b.Events {
					want = append(want, ev.Kv.ModRevision)
				}
				var refused []*testWatch
				r.each(func(w *testWatch) {
					if w.deliver(b) == 0 {
						refused = append(refused, w)
					}
				})
				for _, w := range refused {
					synctest.Wait()
					r.locked(func() {
						require.False(t, w.paused, "seed %d", seed)
						w.deliver(b)
					})
				}
				if rng.IntN(3) == 0 {
					runtime.Gosched()
				}
			}
			ends, closes := seed%3 != 0, seed%3 != 1
			if ends {
				r.each((*testWatch).end)
			}
			if closes {
				r.each((*testWatch).close)
			}
			consumers.Wait()
			synctest.Wait()

			want = append(want, 0)
			for i, w := range r.watches {
				if closes {
					require.Equal(t, want[:len(got[i])], append([]int64{}, got[i]...), "seed %d", seed)
				} else {
					require.Equal(t, want, got[i], "seed %d", seed)
					require.Equal(t, 1, w.finishes, "seed %d", seed)
				}
			}
			require.Zero(t, r.Totals().Bytes, "seed %d", seed)
			require.Zero(t, r.budget.backlogs, "seed %d", seed)
		})
	}
}

func TestALoneWatchHasItsResponseWhenTheMutexIsReleased(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 1)
		w := r.watches[0]
		r.locked(func() {
			w.deliver(r.nextBatch(1, 0))
			require.Empty(t, w.ch, "nothing is copied under the mutex")
		})
		require.Len(t, w.ch, 1)
	})
}

func TestResponsesThatPileUpBeforeAnyIsSentStayInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 2*maxCopied+maxFlushed)
		var want []int64
		r.locked(func() {
			for range 20 {
				b := r.nextBatch(1, 0)
				want = append(want, r.revision)
				for _, w := range r.watches {
					w.deliver(b)
				}
			}
			for _, w := range r.watches {
				w.end()
			}
		})
		for _, w := range r.watches {
			require.Equal(t, append(want, 0), w.readAll())
		}
	})
}

func TestAWatchThatIsClosedBeforeItsResponseIsSentClosesAfterIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 1)
		r.each(func(w *testWatch) {
			w.deliver(r.nextBatch(1, 0))
			w.close()
		})
		require.Equal(t, []int64{r.revision}, r.watches[0].readAll())
		require.Zero(t, r.Totals().Bytes)
	})
}

func TestCheckpointsDoNotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 1)
		w := r.watches[0]
		checkpoint := func(revisions ...int64) {
			r.locked(func() {
				for _, revision := range revisions {
					w.channel.Checkpoint(w, wire.Header{Revision: revision})
				}
			})
			synctest.Wait()
		}
		checkpoint(1, 1)
		checkpoint(1)
		w.take(1)
		require.Empty(t, w.ch)

		r.put(2)
		checkpoint(3)
		w.take(2)
		require.Empty(t, w.ch)

		checkpoint(4)
		notice := <-w.ch
		require.True(t, notice.IsProgressNotify())
		require.Equal(t, int64(4), notice.Header.Revision)
	})
}

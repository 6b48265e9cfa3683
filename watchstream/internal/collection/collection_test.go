package collection

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

type node struct{ Links[node] }

func TestAListActsLikeASlice(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	var list List[node, *node]
	var want []*node
	for range 5000 {
		if rng.IntN(3) > 0 {
			want = append(want, new(node))
			list.Push(want[len(want)-1])
		} else {
			for n := range list.All() {
				if rng.IntN(3) == 0 {
					list.Remove(n)
					want = slices.DeleteFunc(want, func(other *node) bool { return other == n })
				}
			}
		}
		require.True(t, slices.Equal(want, slices.Collect(list.All())))
		require.Equal(t, len(want) == 0, list.Empty())
	}
}

func TestAFIFOKeepsOrderAndShrinks(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	var q FIFO[int]
	pushed, popped := 0, 0
	for _, pushPercent := range []int{70, 50, 20} {
		for range 50_000 {
			if rng.IntN(100) < pushPercent {
				q.Push(pushed)
				pushed++
			} else if q.Len() > 0 {
				require.Equal(t, popped, q.Pop())
				popped++
			}
		}
	}
	require.Equal(t, pushed-popped, q.Len())
	require.LessOrEqual(t, len(q.ring), smallRing)
}

func TestATableKeepsItsEntriesAsItShrinks(t *testing.T) {
	const n = 100_000
	var table Table[int, int]
	for i := range n {
		table.Set(i, -i)
	}
	for i := 3; i < n; i++ {
		require.Equal(t, -i, table.Get(i))
		table.Delete(i)
	}
	require.ElementsMatch(t, []int{0, -1, -2}, table.Values())
	require.LessOrEqual(t, table.peak, smallTable)
}

type walked struct {
	Links[walked]
	listed, seen bool
}

func TestAWalkYieldsOnceWhatWasThereAtItsStartAndStillIs(t *testing.T) {
	for seed := range uint64(2000) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var list WalkList[walked, *walked]
		nodes := make([]walked, 1+rng.IntN(6))
		for i := range nodes {
			nodes[i].listed = true
			list.Push(&nodes[i])
		}
		for n := range list.All() {
			require.True(t, n.listed && !n.seen, "seed %d", seed)
			n.seen = true
			for range rng.IntN(3) {
				if victim := &nodes[rng.IntN(len(nodes))]; victim.listed {
					victim.listed = false
					list.Remove(victim)
				} else {
					list.Push(new(walked))
				}
			}
		}
		for _, n := range nodes {
			require.True(t, n.seen || !n.listed, "seed %d", seed)
		}
	}
}

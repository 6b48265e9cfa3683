package engine

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

func holds(s wire.Spec, key string) bool {
	start := max(s.Key, "\x00")
	if s.End == "" {
		return key == start
	}
	return start <= key && (s.End == "\x00" || key < s.End)
}

func TestTheIndexFindsWhatASearchOfAllFeedsDoes(t *testing.T) {
	keys := []string{"\x00", "a", "a\x00", "ab", "b", "ba", "c", "\xff"}
	for seed := range uint64(300) {
		rng := rand.New(rand.NewPCG(seed, 0))
		key := func() string { return append(keys, "", "")[rng.IntN(len(keys)+2)] }
		var x index
		var feeds []*feed
		for range 60 {
			spec := wire.Spec{Key: key(), End: key(), PrevKV: rng.IntN(2) == 0}
			if f := x.get(&spec); f != nil {
				x.remove(f)
				feeds = slices.DeleteFunc(feeds, func(other *feed) bool { return other == f })
			} else if spec.Valid() {
				feeds = append(feeds, &feed{spec: spec})
				x.add(feeds[len(feeds)-1])
			}
			for _, k := range keys {
				found := map[*feed]int{}
				x.root.holding(k, func(f *feed) { found[f]++ })
				for _, f := range feeds {
					if want := holds(f.spec, k); (found[f] == 1) != want {
						t.Fatalf("seed %d: %+v was found %d times for %q", seed, f.spec, found[f], k)
					}
					if f.spec.Covers(&spec) && holds(spec, k) && !holds(f.spec, k) {
						t.Fatalf("seed %d: %+v does not cover %+v", seed, f.spec, spec)
					}
				}
			}
		}
	}
}

func (n *node) depth() int {
	if n == nil {
		return 0
	}
	return 1 + max(n.left.depth(), n.right.depth())
}

// reaching counts the nodes that a search for key may enter.
func (n *node) reaching(key string) int {
	if n == nil || !n.farthest.Reaches(key) {
		return 0
	}
	if n.feed.spec.Start() > key {
		return 1 + n.left.reaching(key)
	}
	return 1 + n.left.reaching(key) + n.right.reaching(key)
}

func TestASearchAmongPrefixesThatCameInOrderIsShort(t *testing.T) {
	var x index
	for i := range 100_000 {
		x.add(&feed{spec: wire.Spec{Key: fmt.Sprintf("/%06d/", i), End: fmt.Sprintf("/%06d0", i)}})
	}
	require.Less(t, x.root.depth(), 70)
	for _, key := range []string{"/000000/k", "/050000/k", "/099999/k"} {
		require.Less(t, x.root.reaching(key), 70)
	}
}

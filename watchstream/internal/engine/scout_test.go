package engine_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// historian plays an etcd that catches watchers up by 1,000 revisions in each pass.
type historian struct {
	*rig
	rng     *rand.Rand
	history []*mvccpb.Event // of the prefix
	// next has the revision that each watcher on the stream needs.
	next       map[int64]int64
	sent, peak int
}

func (h *historian) answer() {
	s := h.streams[0]
	for requests := s.Take(nil); len(requests) > 0; requests = s.Take(nil) {
		for _, req := range requests {
			switch {
			case req.Kind == wire.Cancel:
				delete(h.next, req.ID)
			case req.Kind == wire.Create && req.Start == 0 && !s.taken[req.ID]:
				h.next[req.ID] = h.revision + 1
			case req.Kind == wire.Create && req.Start > 0:
				h.next[req.ID] = req.Start
			}
			s.answer(req)
		}
	}
	h.peak = max(h.peak, len(h.next))
}

// pass serves the watchers in any order, and reports whether one was behind.
func (h *historian) pass() (behind bool) {
	ids := slices.Sorted(maps.Keys(h.next))
	h.rng.Shuffle(len(ids), func(i, j int) { ids[i], ids[j] = ids[j], ids[i] })
	for _, id := range ids {
		from, _ := slices.BinarySearchFunc(h.history, h.next[id], func(ev *mvccpb.Event, rev int64) int { return int(ev.Kv.ModRevision - rev) })
		if events := h.history[from:min(from+1000, len(h.history))]; len(events) > 0 {
			h.next[id], h.sent, behind = events[len(events)-1].Kv.ModRevision+1, h.sent+len(events), true
			h.streams[0].send(&pb.WatchResponse{WatchId: id, Events: events})
		}
	}
	return behind
}

func (h *historian) reconnect() {
	h.streams[0].Disconnect()
	clear(h.next)
	clear(h.streams[0].taken)
	h.answer()
}

// outage has riders miss writes, of which the prefix gets the share that density gives for each.
func outage(t *testing.T, seed uint64, riders, writes int, density func(i int) float64) (*historian, func()) {
	h := &historian{rig: newRig(t), rng: rand.New(rand.NewPCG(seed, 0)), next: map[int64]int64{}}
	h.config.SharedPrefixes = []wire.Spec{{Key: "/p/", End: "/p0"}}
	sinks, want := make([]*rigSink, riders), make([][]int64, riders)
	for i := range sinks {
		sinks[i] = h.subscribe(wire.Spec{Key: fmt.Sprint("/p/", i)}, 0)
	}
	h.answer()
	for i := range writes {
		rider := h.rng.IntN(riders)
		if ev := h.write(fmt.Sprint("/p/", rider)); h.rng.Float64() < density(i) {
			h.history, want[rider] = append(h.history, ev), append(want[rider], h.revision)
		}
	}
	h.reconnect()
	return h, func() {
		h.streams[0].Tick()
		h.answer()
		h.streams[0].progress()
		h.answer()
		require.Len(t, h.next, 1, "scouts are left on the server")
		for i, sink := range sinks {
			require.Nil(t, sink.ending)
			require.Equal(t, want[i], sink.got, "seed %d, rider %d", seed, i)
		}
	}
}

func dense(int) float64 { return 1 }

func TestScoutsCatchASharedPrefixUpInAFewPasses(t *testing.T) {
	h, check := outage(t, 0, 600, 50_000, dense)
	passes := 0
	for ; h.pass(); passes++ {
		h.answer()
	}
	check()
	require.LessOrEqual(t, passes, 4)
	require.LessOrEqual(t, h.sent, 52_000)
}

func TestAFewRidersSendNoScouts(t *testing.T) {
	h, check := outage(t, 0, 100, 10_000, dense)
	for h.pass() {
		h.answer()
	}
	check()
	require.Equal(t, 1, h.peak)
}

func TestScoutsLoseNothingOfUnevenHistoryThroughLateCancelsAndReconnects(t *testing.T) {
	scouted := 0
	for seed := range uint64(12) {
		rng := rand.New(rand.NewPCG(seed, 1))
		densities := make([]float64, 6)
		for i := range densities {
			densities[i] = []float64{0, 0.2, 0.6, 1, 1}[rng.IntN(5)]
		}
		h, check := outage(t, seed, 600, 24_000, func(i int) float64 { return densities[i/4000] })
		for {
			switch rng.IntN(8) {
			case 0:
				h.reconnect()
			case 1, 2: // requests arrive a pass late
				h.pass()
			}
			if h.answer(); !h.pass() {
				break
			}
		}
		check()
		scouted += min(1, h.peak-1)
	}
	require.Greater(t, scouted, 6)
}

package engine_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"weak"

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

// catchUp serves passes until no watcher is behind, and returns how many that took.
func (h *historian) catchUp() (passes int) {
	for ; h.pass(); passes++ {
		h.answer()
	}
	return passes
}

func TestScoutsCatchManyRidersUpInAFewPasses(t *testing.T) {
	t.Parallel()
	h, check := outage(t, 0, 5200, 13_000, dense)
	require.LessOrEqual(t, h.catchUp(), 4)
	check()
	require.LessOrEqual(t, h.sent, 13_000)
}

func TestPartiesOfScoutsGrowWhileTheyFetchNothingTwice(t *testing.T) {
	t.Parallel()
	h, check := outage(t, 0, 600, 25_000, dense)
	require.LessOrEqual(t, h.catchUp(), 6)
	check()
	require.LessOrEqual(t, h.sent, 25_000)
}

func TestAFewRidersSendNoScouts(t *testing.T) {
	t.Parallel()
	h, check := outage(t, 0, 100, 10_000, dense)
	h.catchUp()
	check()
	require.Equal(t, 1, h.peak)
}

func TestScoutsLoseNothingOfUnevenHistoryThroughLateCancelsAndReconnects(t *testing.T) {
	t.Parallel()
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

func TestAScoutThatFindsNothingNewDoesNotLeaveTheHostToFetchItAllAgain(t *testing.T) {
	t.Parallel()
	for seed := range uint64(6) { // for the order of the batches
		h, check := outage(t, seed, 600, 8000, func(i int) float64 {
			if i >= 4000 && i < 7000 {
				return 0
			}
			return 1
		})
		require.Equal(t, 2, h.catchUp(), "seed %d", seed)
		check()
	}
}

func TestScoutsHoldLittleOfLargeValuesThatTheHostHasYetToReach(t *testing.T) {
	t.Parallel()
	h, check := outage(t, 0, 600, 7500, dense)
	large := make([]byte, 64<<10)
	for _, ev := range h.history[2000:] {
		ev.Kv.Value = large
	}
	h.pass()
	h.answer()
	require.Len(t, h.next, 5)
	var batches []weak.Pointer[*mvccpb.Event]
	for _, id := range slices.Sorted(maps.Keys(h.next))[1:] { // the host's own batch is late
		events := slices.Clone(h.history[h.next[id]-rigStart-1:][:1000])
		batches = append(batches, weak.Make(&events[0]))
		h.streams[0].send(&pb.WatchResponse{WatchId: id, Events: events})
	}
	h.answer()
	runtime.GC()
	for _, b := range batches {
		require.True(t, b.Value() == nil, "a batch of 62 MiB is held outside the budget")
	}
	h.catchUp()
	check()
}

func TestScoutsThatFetchThingsTwiceAreNotSentAgain(t *testing.T) {
	t.Parallel()
	h, check := outage(t, 0, 600, 30_000, dense)
	for h.pass() {
		if len(h.next) > 1 { // their cancels arrive two passes late
			h.pass()
			h.pass()
		}
		h.answer()
	}
	check()
	require.Less(t, h.sent, 45_000)
}

func TestAHostThatFallsBehindDuringAHandOverLeavesNoWatcherBehind(t *testing.T) {
	t.Parallel()
	h := &historian{rig: newRig(t), rng: rand.New(rand.NewPCG(0, 0)), next: map[int64]int64{}}
	h.config.SharedPrefixes = []wire.Spec{{Key: "/p/", End: "/p0"}}
	sinks := make([]*rigSink, 600)
	for i := range sinks {
		sinks[i] = h.subscribe(wire.Spec{Key: fmt.Sprint("/p/", i)}, 0)
	}
	h.answer()
	old := h.streams[0]
	old.HandOver()
	old.Tick()
	h.answer()
	old.progress() // the riders get their heirs
	h.serve()
	require.Len(t, h.streams, 2)

	for range 8000 {
		h.history = append(h.history, h.write("/p/0"))
	}
	for !old.stopped && h.pass() {
		h.answer()
	}
	h.serve()
	require.Equal(t, revisions(rigStart+1, h.revision), sinks[0].got)
	for _, sink := range sinks {
		h.Cancel(&sink.sub)
	}
	h.serve()
	require.Zero(t, h.config.Counters.Feeds, "watchers are left on the server")
	for _, s := range h.streams {
		require.True(t, s.stopped)
	}
}

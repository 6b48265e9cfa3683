package sim

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	schedules     = 5000
	stepsPerRun   = 600
	maxTurns      = 400
	refreshPeriod = 5 * time.Second
)

var (
	errFatal     = errors.New("the stream failed for good")
	errOversized = errors.New("the request is too large")
)

// TestSimulation drives an engine against the model server through random schedules of
// opens, cancels, writes, responses and faults. Each schedule follows from its seed alone.
func TestSimulation(t *testing.T) {
	first, count := uint64(1), uint64(schedules)
	if testing.Short() {
		count /= 5
	}
	if env := os.Getenv("SCHEDULES"); env != "" {
		var err error
		count, err = strconv.ParseUint(env, 10, 64)
		require.NoError(t, err, "SCHEDULES")
	}
	if env := os.Getenv("SEED"); env != "" {
		seed, err := strconv.ParseUint(env, 10, 64)
		if err != nil {
			t.Fatalf("SEED: %v", err)
		}
		first, count = seed, 1
	}
	reached := make(map[string]int)
	for seed := first; seed < first+count; seed++ {
		s := newSim(t, seed, reached)
		if count == 1 {
			s.log = new(log)
		}
		s.run()
	}
	t.Logf("%d schedules reached %v", count, reached)
	for _, what := range []string{
		"event", "progress", "compacted", "pause", "barrier", "replaced", "renewal", "storm",
		"move", "left", "fault passed", "waited in vain", "standby", "stood in", "rolled back", "oversized", "proxy skip",
		"crowd", "job", "sweep", "catch-up stream", "caught up", "part", "denied", "checkpoint",
	} {
		if count > 1 && reached[what] == 0 {
			t.Errorf("no schedule reached %q", what)
		}
	}
}

func TestASeedGivesTheSameTranscriptTwice(t *testing.T) {
	transcript := func(seed uint64) []string {
		s := newSim(t, seed, make(map[string]int))
		s.log = new(log)
		s.run()
		return s.log.lines
	}
	for seed := range uint64(60) {
		require.Equal(t, transcript(seed), transcript(seed), "seed %d", seed)
	}
}

type sim struct {
	t       testing.TB
	seed    uint64
	rng     *rand.Rand
	reached map[string]int
	log     *log

	// What kind of run this is.
	servers                []kind // by member
	createdWithoutRevision bool
	proxy                  bool // a foreign server is grpc-proxy, and not kine
	controlBias, pauseRate int
	faulty                 bool // cleared to let the run come to rest
	orderly                bool // set for a transcript, in which nothing is left to chance

	store     *store
	faults    []fault // by member
	config    engine.Config
	engine    *engine.Engine
	drivers   []*driver
	started   int // counts streams
	observers []*observer
	watched   int            // counts watches
	starts    map[int64]bool // the revisions that callers have asked for
	failed    bool           // a stream has, which may have kept watches from moving
	proxyCuts int
	requests  int // counts all but probes
	// idle is set while the engine has no watch, and working while it has jobs.
	idle, working bool
}

// blankSim returns a run with the given members, in which nothing goes wrong by itself.
func blankSim(t testing.TB, seed uint64, reached map[string]int, servers ...kind) *sim {
	s := &sim{t: t, seed: seed, rng: rand.New(rand.NewPCG(seed, 0)), reached: reached, starts: map[int64]bool{}}
	s.useServers(servers)
	s.config = engine.Config{
		Share: true, HasPassword: true, RefreshPeriod: refreshPeriod, PrefixDenied: func(string) { s.reached["denied"]++ },
		Jobs: engine.Jobs{Slice: 256, Wake: func() { s.working = true }},
	}
	s.newEngine()
	return s
}

func (s *sim) useServers(servers []kind) {
	s.servers, s.faults = servers, make([]fault, len(servers))
	s.store = &store{id: 1, rev: 1, applied: slices.Repeat([]int64{1}, len(servers))}
}

func newSim(t testing.TB, seed uint64, reached map[string]int) *sim {
	s := blankSim(t, seed, reached)
	s.useServers(pick(s, [][]kind{
		{currentEtcd},
		{currentEtcd},
		{currentEtcd, currentEtcd, currentEtcd},
		{currentEtcd, currentEtcd, currentEtcd},
		{currentEtcd, currentEtcd, currentEtcd},
		{oldEtcd, currentEtcd},
		{oldEtcd, oldEtcd},
		{foreign},
	}))
	s.faulty = true
	s.proxy = s.servers[0] == foreign && s.chance(50)
	s.createdWithoutRevision = s.servers[0] == foreign && !s.proxy && s.chance(50)
	s.controlBias, s.pauseRate = pick(s, []int{10, 50, 90}), pick(s, []int{0, 5, 30})
	s.config.Share, s.config.Standby, s.config.Checkpoints = s.chance(85), s.chance(30), seed%2 == 0
	s.config.Jobs.Slice = pick(s, []int{1, 3, 256})
	s.config.SharedPrefixes = pick(s, [][]wire.Spec{nil, {{Key: "a", End: "d"}}, {{Key: "a", End: "r"}}, {{Key: "A", End: "zz"}, {Key: "a", End: "c"}}})
	return s
}

func pick[T any](s *sim, from []T) T { return from[s.rng.IntN(len(from))] }

func (s *sim) chance(percent int) bool { return s.rng.IntN(100) < percent }

// honest reports whether the progress of all members can be trusted.
func (s *sim) honest() bool { return s.servers[0] == currentEtcd }

func (s *sim) failf(format string, args ...any) {
	if s.log != nil {
		s.t.Log("\n" + strings.Join(s.log.lines, "\n"))
	}
	s.t.Logf("streams %+v", s.engine.AppendSummaries(nil))
	s.t.Logf("servers %v, proxy %v, faults %v, applied %v, %+v", s.servers, s.proxy, s.faults, s.store.applied, s.config.Counters)
	s.t.Logf("sharing %v, standby %v, prefixes %v, slice %d", s.config.Share, s.config.Standby, s.config.SharedPrefixes, s.config.Jobs.Slice)
	s.t.Fatalf("%s\nreplay with: SEED=%d go test -run TestSimulation ./watchstream/internal/tests/sim",
		fmt.Sprintf(format, args...), s.seed)
}

func (s *sim) run() {
	defer func() {
		if r := recover(); r != nil {
			s.t.Logf("replay with SEED=%d", s.seed)
			panic(r)
		}
	}()
	onStream := func(act func(*driver)) func() {
		return func() {
			if len(s.drivers) > 0 {
				act(pick(s, s.drivers))
			}
		}
	}
	var steps []func()
	for _, step := range []struct {
		weight int
		act    func()
	}{
		{60, s.subscribe}, {25, s.cancel}, {60, s.write}, {40, s.apply}, {15, s.requestProgress}, {20, s.resume},
		{6, s.compact}, {3, s.expireToken}, {1, s.replaceCluster}, {1, s.storm}, {1, s.crowd}, {2, s.replay},
		{4, s.breakMember}, {2, s.lastingFault}, {1, s.passingFault}, {1, s.standIn}, {1, s.rollBack},
		{200, func() { s.work() }},
		{120, onStream(func(d *driver) { d.take() })},
		{200, onStream(func(d *driver) { d.conn.read() })},
		{200, onStream(func(d *driver) { d.conn.sync() })},
		{300, onStream(func(d *driver) { d.conn.send() })},
		{300, onStream(func(d *driver) { d.receive() })},
		{80, onStream((*driver).tick)},
		{30, onStream((*driver).advise)},
		{6, onStream((*driver).misadvise)},
		{5, onStream(func(d *driver) { d.conn.periodicProgress() })},
		{6, onStream((*driver).disconnect)},
		{1, onStream((*driver).fail)},
	} {
		// Some runs have much of a thing and some none, which reaches more than an even mix.
		steps = append(steps, slices.Repeat([]func(){step.act}, step.weight*pick(s, []int{1, 1, 1, 3})/pick(s, []int{1, 1, 2}))...)
	}
	for range stepsPerRun {
		pick(s, steps)()
	}
	s.finish()
}

// finish ends the faults, and checks that nothing was lost and nothing is left.
func (s *sim) finish() {
	s.faulty = false
	s.recover()
	for _, o := range s.active() {
		o.checkComplete(true)
	}
	s.checkServerWatches()
	s.checkQuiet()

	// Cursors are fresh now, so losing all history must cost no watch anything.
	if before := len(s.active()); s.honest() {
		s.store.compacted = s.store.rev
		for _, d := range slices.Clone(s.drivers) {
			d.disconnect()
		}
		s.recover()
		if after := len(s.active()); after != before {
			s.failf("%d idle watches did not survive a compaction and a reconnect", before-after)
		}
		s.checkServerWatches()
	}

	for _, o := range slices.Clone(s.active()) {
		s.drop(o)
	}
	s.settle()
	c := s.config.Counters
	if c.Watches != 0 || c.Paused != 0 || c.Watchers != 0 || c.Streams != 0 || c.Depth != 0 || len(s.drivers) != 0 {
		s.failf("left over with no watch: %d streams, and %+v", len(s.drivers), c)
	}
	if !s.idle && c.Peak > 0 {
		s.failf("the host was not told that the engine is idle")
	}
}

// checkQuiet checks that an engine with nothing to do sends nothing but probes.
func (s *sim) checkQuiet() {
	before := s.requests
	if s.pass(refreshPeriod); s.requests != before && !s.failed {
		s.failf("the engine never falls quiet")
	}
}

// checkServerWatches checks that the server holds the sources and no more, and no twins.
func (s *sim) checkServerWatches() {
	total := 0
	// Only the largest stream with a lapsed token, or a standby, may stay beside the live one.
	inUse := slices.DeleteFunc(slices.Clone(s.drivers), func(d *driver) bool { return len(d.conn.watches) == 0 })
	if len(inUse) > 2 && s.honest() && !s.failed {
		s.failf("%d streams have watchers, so some never moved", len(inUse))
	}
	for _, d := range s.drivers {
		total += len(d.conn.watches)
		var specs []wire.Spec
		for _, w := range d.conn.watches {
			// A watch from a revision that is still to come shares only once that has come.
			early := slices.ContainsFunc(s.active(), func(o *observer) bool { return o.spec == w.spec && o.has > s.store.rev })
			if !w.spec.Fragment && !early && slices.Contains(specs, w.spec) && s.config.Share && s.honest() {
				s.failf("twins of %+v never merged", w.spec)
			}
			specs = append(specs, w.spec)
			wanted := func(o *observer) bool { return o.spec.Key == w.spec.Key && o.spec.End == w.spec.End }
			shared := slices.Contains(s.config.SharedPrefixes, wire.Spec{Key: w.spec.Key, End: w.spec.End})
			if !shared && !slices.ContainsFunc(s.active(), wanted) {
				s.failf("the server still has %+v, which nobody watches", w.spec)
			}
		}
	}
	if sources := s.config.Counters.Watchers; total != sources {
		s.failf("the server has %d watchers for %d sources", total, sources)
	}
}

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

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	schedules     = 5000
	stepsPerRun   = 600
	maxRestRounds = 400
)

var (
	errFatal     = errors.New("the stream failed for good")
	errOversized = errors.New("the request is too large")
)

// TestSimulation drives an engine and its health against the model server through random schedules of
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
		newSim(t, seed, reached).run()
	}
	t.Logf("%d schedules reached %v", count, reached)
	for _, what := range []string{
		"event", "progress", "compacted", "pause", "barrier", "replaced", "renewal", "storm",
		"move", "left", "stale read", "rolled back", "oversized", "proxy skip", "crowd",
		"rest", "sweep", "catch-up stream", "hand-over", "ride", "denied", "postponed", "checkpoint",
	} {
		if count > 1 && reached[what] == 0 {
			t.Errorf("no schedule reached %q", what)
		}
	}
}

func TestASeedGivesTheSameTranscriptTwice(t *testing.T) {
	transcript := func(seed uint64) []string {
		s := newSim(t, seed, make(map[string]int))
		var lines []string
		s.transcript = &lines
		s.run()
		return lines
	}
	seeds := []uint64{118, 382, 767, 775, 1199, 1405, 2678} // these are sensitive to the order of heirs
	for seed := range uint64(100) {
		seeds = append(seeds, seed)
	}
	for _, seed := range seeds {
		require.Equal(t, transcript(seed), transcript(seed), "seed %d", seed)
	}
}

type sim struct {
	t       testing.TB
	seed    uint64
	rng     *rand.Rand
	reached map[string]int
	// transcript, if set, gets a line for each request and response.
	transcript *[]string

	// What kind of run this is.
	dialects               []wire.Dialect // by member
	createdWithoutRevision bool
	proxy                  bool // a foreign server is grpc-proxy, and not kine
	controlBias, pauseRate int
	faulty                 bool // cleared to let the run come to rest

	store       *store
	config      engine.Config
	engine      *engine.Engine
	network     network
	drivers     []*driver
	observers   []*observer
	starts      map[int64]bool // the revisions that callers have asked for
	failed      bool           // a stream has, which may have ended hand-overs
	proxyCuts   int
	idle        bool
	steps       []func()
	interrupted bool
}

func newSim(t testing.TB, seed uint64, reached map[string]int) *sim {
	s := &sim{t: t, seed: seed, rng: rand.New(rand.NewPCG(seed, 0)), reached: reached, faulty: true, starts: map[int64]bool{}}
	s.dialects = pick(s, [][]wire.Dialect{
		{wire.Etcd},
		{wire.Etcd},
		{wire.Etcd, wire.Etcd, wire.Etcd},
		{wire.Etcd, wire.Etcd, wire.Etcd},
		{wire.OldEtcd, wire.Etcd},
		{wire.Foreign},
	})
	s.proxy = s.dialects[0] == wire.Foreign && s.chance(50)
	s.createdWithoutRevision = s.dialects[0] == wire.Foreign && !s.proxy && s.chance(50)
	s.controlBias, s.pauseRate = pick(s, []int{10, 50, 90}), pick(s, []int{0, 5, 30})
	s.store = &store{id: 1, rev: 1, applied: slices.Repeat([]int64{1}, len(s.dialects))}
	s.config = engine.Config{Share: s.chance(85), HasPassword: true, Checkpoints: seed%2 == 0, Rest: s.interrupt}
	s.config.Slice = pick(s, []int{1, 3, 256})
	s.config.SharedPrefixes = pick(s, [][]wire.Spec{nil, {{Key: "a", End: "d"}}, {{Key: "a", End: "r"}}, {{Key: "a", End: "zz"}, {Key: "a", End: "c"}}})
	s.config.PrefixDenied = func(string) { s.reached["denied"]++ }
	s.newEngine()
	s.startHealth()
	return s
}

func pick[T any](s *sim, from []T) T { return from[s.rng.IntN(len(from))] }

func (s *sim) chance(percent int) bool { return s.rng.IntN(100) < percent }

func (s *sim) record(line func() string) {
	if s.transcript != nil {
		*s.transcript = append(*s.transcript, line())
	}
}

func (s *sim) honest() bool { return s.dialects[0] == wire.Etcd }

func (s *sim) failf(format string, args ...any) {
	for _, d := range s.drivers {
		s.t.Logf("a stream on member %d has %d watches: %+v", d.conn.member, len(d.conn.watches), d.record.Status)
	}
	s.t.Logf("servers %v, proxy %v, faults %v, applied %v, %+v", s.dialects, s.proxy, s.network.faults, s.store.applied, s.config.Counters)
	s.t.Logf("sharing %v, prefixes %v, slice %d", s.config.Share, s.config.SharedPrefixes, s.config.Slice)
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
	for _, step := range []struct {
		weight int
		act    func()
	}{
		{60, s.subscribe}, {25, s.cancel}, {60, s.write}, {40, s.apply}, {15, s.requestProgress}, {20, s.resume},
		{6, s.compact}, {3, s.expireToken}, {1, s.replaceCluster}, {1, s.storm}, {1, s.crowd}, {2, s.replay},
		{4, s.breakMember}, {2, s.outlast}, {1, s.rollBack},
		{60, func() { s.stepHealth(s.network.health.Tick()) }},
		{90, func() { s.answerCheck() }},
		{120, onStream(func(d *driver) { d.take() })},
		{200, onStream(func(d *driver) { d.conn.read() })},
		{200, onStream(func(d *driver) { d.conn.sync() })},
		{300, onStream(func(d *driver) { d.conn.send() })},
		{300, onStream(func(d *driver) { d.receive() })},
		{30, onStream(func(d *driver) { d.tick() })},
		{10, onStream(func(d *driver) { d.stream.Refresh() })},
		{10, onStream(func(d *driver) { d.stream.Probe() })},
		{6, onStream(func(d *driver) { d.stream.HandOver() })},
		{5, onStream(func(d *driver) { d.conn.periodicProgress() })},
		{6, onStream((*driver).reconnect)},
		{1, onStream((*driver).fail)},
	} {
		// Some runs have much of a thing and some none, which reaches more than an even mix.
		s.steps = append(s.steps, slices.Repeat([]func(){step.act}, step.weight*pick(s, []int{1, 1, 1, 3})/pick(s, []int{1, 1, 2}))...)
	}
	for range stepsPerRun {
		pick(s, s.steps)()
	}
	s.finish()
}

// interrupt is what other goroutines do while a long pass has let go of the mutex.
func (s *sim) interrupt() {
	if !s.faulty || s.interrupted {
		return
	}
	s.interrupted = true
	s.reached["rest"]++
	for range s.rng.IntN(12) {
		pick(s, s.steps)()
	}
	s.interrupted = false
}

func (s *sim) active() []*observer {
	s.observers = slices.DeleteFunc(s.observers, func(o *observer) bool { return o.over })
	return s.observers
}

func (s *sim) subscribe() {
	spec := pick(s, []wire.Spec{
		{Key: "a"}, {Key: "a"}, {Key: "a"}, {Key: "b"}, {Key: "quiet"}, {Key: "quiet"}, {Key: "a", End: "d"},
		{Key: "a", End: "d", Fragment: true}, {Key: "a", End: "d", FilterPut: true},
		{Key: "c", ProgressNotify: true}, {Key: "b", PrevKV: true},
		{Key: "b", End: "c", FilterDelete: true}, {Key: "a", End: "x", PrevKV: true}, {Key: forbiddenKey},
	})
	if s.chance(1) {
		spec.Key = oversizedKey
	}
	rev := s.store.rev
	s.watch(spec, pick(s, []int64{0, 0, 0, rev, rev + 1, rev + 3, 1 + s.rng.Int64N(rev)}))
}

func (s *sim) watch(spec wire.Spec, revision int64) *observer {
	o := &observer{sim: s, spec: spec, revision: revision, has: revision - 1, calledAt: slices.Min(s.store.applied)}
	if s.idle { // as a Watcher forgets a group that has no watch
		s.newEngine()
	}
	s.observers, s.idle = append(s.observers, o), false
	s.starts[revision] = true
	s.engine.Subscribe(&o.sub, o, spec, revision)
	return o
}

func (s *sim) drop(o *observer) {
	o.over = true
	s.engine.Cancel(&o.sub)
}

func (s *sim) cancel() {
	if active := s.active(); len(active) > 0 {
		s.drop(pick(s, active))
	}
}

// storm opens more watches than the cancel window holds, and cancels them together.
func (s *sim) storm() {
	if s.interrupted || !s.chance(5) || len(s.drivers) == 0 {
		return
	}
	s.reached["storm"]++
	var doomed []*observer
	for i := range 400 {
		doomed = append(doomed, s.watch(wire.Spec{Key: "storm" + strconv.Itoa(i)}, 0))
	}
	for range 1000 {
		for _, d := range slices.Clone(s.drivers) {
			_, _, _, _ = d.take(), d.conn.read(), d.conn.send(), d.receive()
		}
	}
	for _, o := range doomed {
		s.drop(o)
	}
}

// crowd pauses more watches than may catch up at once, and resumes them together.
func (s *sim) crowd() {
	if s.interrupted || !s.chance(10) || !s.honest() {
		return
	}
	s.calmly(func() {
		clear(s.network.faults)
		var crowd []*observer
		for i := range 100 {
			crowd = append(crowd, s.watch(wire.Spec{Key: "a", End: crowdEnd + strconv.Itoa(i)}, 0))
		}
		s.settle()
		for _, o := range crowd {
			o.stuck = true
		}
		s.writeKeys(0)
		s.settle()
		for _, o := range crowd {
			o.stuck = false
		}
		s.resume()
		catchingUp := 0
		for _, d := range slices.Clone(s.drivers) {
			for d.take() || d.conn.read() { //nolint:revive // the server makes the watches, and sends nothing
			}
			for _, w := range d.conn.watches {
				if strings.HasPrefix(w.spec.End, crowdEnd) && !d.conn.synced(w) {
					catchingUp++
				}
			}
		}
		if catchingUp > 64 {
			s.failf("%d paused watches catch up at once", catchingUp)
		}
		if catchingUp == 64 {
			s.reached["crowd"]++
		}
		s.settle()
		for _, o := range crowd {
			o.checkComplete(false)
			s.drop(o)
		}
	})
}

// replay opens a watch from long ago beside a live one. It must catch up on another stream, and
// then come over.
func (s *sim) replay() {
	if s.interrupted || len(s.dialects) > 1 || !s.honest() || !s.chance(30) {
		return
	}
	s.calmly(func() {
		streamOf := func(end string) *driver {
			for _, d := range s.drivers {
				if slices.ContainsFunc(d.conn.watches, func(w *serverWatch) bool { return w.spec.End == end }) {
					return d
				}
			}
			return nil
		}
		s.resume()
		s.rest()
		current := s.watch(wire.Spec{Key: "0", End: "0live"}, 0)
		s.rest()
		start := s.store.rev + 1
		for range 20 {
			s.writeKeys(3) // which the live stream does not hear of
		}
		old := s.watch(wire.Spec{Key: "1", End: "1old"}, start)
		for range maxRestRounds {
			if old.opened {
				break
			}
			for _, d := range slices.Clone(s.drivers) {
				_, _, _, _ = d.take(), d.conn.read(), d.conn.send(), d.receive()
			}
		}
		if streamOf("1old") == streamOf("0live") {
			s.failf("a replay shares the live stream")
		}
		s.reached["catch-up stream"]++
		if s.rest(); streamOf("1old") != streamOf("0live") {
			s.failf("a replay that has caught up was not handed over")
		}
		s.reached["hand-over"]++
		old.checkComplete(false)
		s.drop(old)
		s.drop(current)
	})
}

const crowdEnd = "b/"

// calmly runs f with no fault but those that it makes.
func (s *sim) calmly(f func()) {
	s.faulty = false
	f()
	s.faulty = true
}

func (s *sim) write() { s.writeKeys(s.rng.Perm(4)[:1+s.rng.IntN(3)]...) }

func (s *sim) writeKeys(keys ...int) {
	st := s.store
	st.rev++
	for _, i := range keys {
		st.events = append(st.events, &mvccpb.Event{
			Type: pick(s, []mvccpb.Event_EventType{clientv3.EventTypePut, clientv3.EventTypePut, clientv3.EventTypeDelete}),
			Kv:   &mvccpb.KeyValue{Key: []byte{"abcx"[i]}, ModRevision: st.rev},
		})
	}
	s.apply()
}

// apply brings one member up to date.
func (s *sim) apply() { s.catchUp(s.rng.IntN(len(s.dialects))) }

func (s *sim) catchUp(member int) {
	if f := s.network.faults[member]; f != partitioned && f != lagging {
		s.store.applied[member] = s.store.rev
	}
}

func (s *sim) compact() {
	s.store.compacted += s.rng.Int64N(s.store.rev - s.store.compacted + 1)
}

func (s *sim) expireToken() { s.store.token++ }

// replaceCluster gives the cluster another id. The history stays, so that a cursor
// cannot tell: only the id does.
func (s *sim) replaceCluster() {
	if s.dialects[0] != wire.Foreign && !s.interrupted && s.chance(30) {
		s.store.id++
		s.startHealth()
		s.interrupted = true // all connections break at once
		defer func() { s.interrupted = false }()
		for _, d := range slices.Clone(s.drivers) {
			d.reconnect()
		}
	}
}

func (s *sim) requestProgress() {
	for _, o := range s.active() {
		o.asked++
		o.owed, o.askedAt = true, slices.Min(s.store.applied)
	}
	s.engine.RequestProgress()
}

func (s *sim) resume() {
	for _, o := range s.active() {
		if paused := o.paused; (paused || o.full) && (!s.faulty || s.chance(50)) {
			o.paused, o.full = false, false
			o.check(s.engine.Resume(&o.sub) == paused, "the engine does not agree that paused=%v", paused)
		}
	}
}

// turn runs everything that can move without the passing of time, and reports whether anything did.
func (s *sim) turn() (moved bool) {
	for _, d := range slices.Clone(s.drivers) {
		for d.take() || d.conn.read() || d.conn.sync() || d.conn.send() || d.receive() {
			moved = true
		}
		moved = d.tick() || moved
	}
	return moved
}

// settle gives the streams a few turns on members that are as up to date as they can be.
func (s *sim) settle() {
	for i := range s.store.applied {
		s.catchUp(i)
	}
	for i := 0; i < 8 && s.turn(); i++ { //nolint:revive // turning is all there is to do
	}
}

// rest runs everything that can move until nothing does.
func (s *sim) rest() {
	for range maxRestRounds {
		if !s.turn() {
			return
		}
	}
	s.failf("the engine never came to rest")
}

// finish ends the faults, and checks that nothing was lost and nothing is left.
func (s *sim) finish() {
	s.faulty = false
	clear(s.network.faults)
	for i := range s.store.applied {
		s.store.applied[i] = s.store.rev
	}
	s.resume()
	s.rest()
	for _, o := range s.active() {
		o.checkComplete(false)
	}
	for range 2 { // a hand-over may have to wait for the first to bring its heir up to date
		for _, d := range slices.Clone(s.drivers) {
			d.stream.Refresh()
		}
		s.rest()
	}
	for _, o := range s.active() {
		o.checkComplete(true)
	}
	s.checkServerWatches()

	// Cursors are fresh now, so losing all history must cost no watch anything.
	if before := len(s.active()); s.honest() {
		s.store.compacted = s.store.rev
		for _, d := range slices.Clone(s.drivers) {
			d.reconnect()
		}
		s.rest()
		if after := len(s.active()); after != before {
			s.failf("%d idle watches did not survive a compaction and a reconnect", before-after)
		}
		s.checkServerWatches()
	}

	for _, o := range slices.Clone(s.active()) {
		s.drop(o)
	}
	c := s.config.Counters
	if c.Watches != 0 || c.Paused != 0 || c.Feeds != 0 || c.Streams != 0 || c.Depth != 0 || len(s.drivers) != 0 {
		s.failf("left over with no watch: %d streams, and %+v", len(s.drivers), c)
	}
	if !s.idle && c.Peak > 0 {
		s.failf("the host was not told that the engine is idle")
	}
}

// checkServerWatches checks that the server holds the feeds and no more, and no twins.
func (s *sim) checkServerWatches() {
	total := 0
	// Only the largest stream with a lapsed token may stay beside the live one.
	inUse := slices.DeleteFunc(slices.Clone(s.drivers), func(d *driver) bool { return len(d.conn.watches) == 0 })
	if len(inUse) > 2 && s.honest() && !s.failed {
		s.failf("%d streams have watches, so some were never handed over", len(inUse))
	}
	for _, d := range s.drivers {
		total += len(d.conn.watches)
		var specs []wire.Spec
		for _, w := range d.conn.watches {
			if !w.spec.Fragment && slices.Contains(specs, w.spec) && s.config.Share && s.honest() && (w.spec.End == "" || !s.failed) {
				s.failf("twins of %+v never merged", w.spec)
			}
			specs = append(specs, w.spec)
			wanted := func(o *observer) bool { return o.spec.Key == w.spec.Key && o.spec.End == w.spec.End }
			shared := slices.Contains(s.config.SharedPrefixes, wire.Spec{Key: w.spec.Key, End: w.spec.End})
			if !shared && !slices.ContainsFunc(s.active(), wanted) && s.honest() && !s.failed {
				s.failf("the server still has %+v, which nobody watches", w.spec)
			}
		}
	}
	if feeds := s.config.Counters.Feeds; total != feeds {
		s.failf("the server has %d watches for %d feeds", total, feeds)
	}
}

// host is the [engine.Host] of one engine.
type host struct {
	*sim
	own *engine.Engine
}

func (s *sim) newEngine() {
	h := &host{sim: s}
	h.own = engine.New(&s.config, h)
	s.engine = h.own
}

func (h *host) Idle() { h.idle = h.idle || h.engine == h.own }

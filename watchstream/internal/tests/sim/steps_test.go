package sim

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// This file has what callers and writers do in a schedule.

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
	s.watched++
	o := &observer{sim: s, number: s.watched, spec: spec, revision: revision, has: revision - 1, calledAt: slices.Min(s.store.applied)}
	if s.idle { // as a Watcher forgets a group that has no watch
		s.newEngine()
	}
	s.observers, s.idle = append(s.observers, o), false
	s.starts[revision] = true
	s.log.printf("watch %d asks for %s", o.number, describeSpec(spec))
	s.engine.Subscribe(&o.sub, o, spec, revision)
	return o
}

func (s *sim) drop(o *observer) {
	o.over = true
	s.log.printf("watch %d is cancelled", o.number)
	s.engine.Cancel(&o.sub)
}

func (s *sim) cancel() {
	if active := s.active(); len(active) > 0 {
		s.drop(pick(s, active))
	}
}

// storm opens more watches than the cancel window holds, and cancels them together.
func (s *sim) storm() {
	if !s.chance(5) || len(s.drivers) == 0 {
		return
	}
	s.reached["storm"]++
	var doomed []*observer
	for i := range 400 {
		doomed = append(doomed, s.watch(wire.Spec{Key: "storm" + strconv.Itoa(i)}, 0))
	}
	for range 1000 {
		for _, d := range slices.Clone(s.drivers) {
			_, _, _, _, _ = s.work(), d.take(), d.conn.read(), d.conn.send(), d.receive()
		}
	}
	for _, o := range doomed {
		s.drop(o)
	}
}

// crowd pauses more watches than may catch up at once, and resumes them together.
func (s *sim) crowd() {
	if !s.chance(10) || !s.honest() {
		return
	}
	s.calmly(func() {
		s.recover()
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
			for s.work() || d.take() || d.conn.read() { //nolint:revive // the server makes the watches, and sends nothing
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
	if len(s.servers) > 1 || !s.honest() || !s.chance(30) {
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
		s.recover()
		current := s.watch(wire.Spec{Key: "0", End: "0live"}, 0)
		s.pass(time.Second)
		start := s.store.rev + 1
		for range 20 {
			s.writeKeys(3) // which the live stream does not hear of
		}
		old := s.watch(wire.Spec{Key: "1", End: "1old"}, start)
		for range maxTurns {
			if old.opened {
				break
			}
			for _, d := range slices.Clone(s.drivers) {
				_, _, _, _, _ = s.work(), d.take(), d.conn.read(), d.conn.send(), d.receive()
			}
		}
		if streamOf("1old") == streamOf("0live") {
			s.failf("a replay shares the live stream")
		}
		s.reached["catch-up stream"]++
		if s.pass(time.Second); streamOf("1old") != streamOf("0live") {
			s.failf("a replay that has caught up did not move")
		}
		s.reached["caught up"]++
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
func (s *sim) apply() { s.catchUp(s.rng.IntN(len(s.servers))) }

func (s *sim) applyEverywhere() {
	for member := range s.servers {
		s.catchUp(member)
	}
}

func (s *sim) catchUp(member int) {
	if f := s.faults[member]; f != lagging {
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
	if s.servers[0] != foreign && s.chance(30) {
		for s.work() { // what the old cluster has sent is told first
		}
		s.store.id++
		for _, d := range slices.Clone(s.drivers) {
			d.disconnect()
		}
	}
}

func (s *sim) requestProgress() {
	for _, o := range s.active() {
		o.asked++
		o.owed, o.askedAt = true, slices.Min(s.store.applied)
	}
	s.engine.RequestProgress(nil)
}

func (s *sim) resume() {
	for _, o := range s.active() {
		if paused := o.paused; (paused || o.full) && (!s.faulty || s.chance(50)) {
			o.paused, o.full = false, false
			o.check(s.engine.Resume(&o.sub) == paused, "the engine does not agree that paused=%v", paused)
		}
	}
}

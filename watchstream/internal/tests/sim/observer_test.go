package sim

import (
	"errors"
	"math"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// observer is a sink that checks everything it is given against the model's store.
type observer struct {
	sim    *sim
	number int
	sub    engine.Subscriber
	spec   wire.Spec
	// revision is what Watch asked for, and calledAt what every member had applied by then.
	revision, calledAt int64
	cluster            uint64 // that it opened on

	opened, over bool
	// paused is set after it refused a batch, and full after it refused progress.
	paused, full bool
	// refusedAt is the revision at which it last refused an event that had its previous value.
	refusedAt int64
	// stuck makes it refuse every batch.
	stuck bool
	// lost is the first revision that a rollback has just taken away, or 0.
	lost      int64
	lastEvent int64
	// has is the revision up to which it has every event. While vague is set, it may
	// still be given earlier ones, because the server did not say where it began.
	has   int64
	vague bool
	// told is the highest revision in a progress notice.
	told int64
	// asked counts RequestProgress calls, and notices those received. owed is set from
	// a call until the notice that follows it, which must be at askedAt or later.
	asked, notices int
	owed           bool
	askedAt        int64
}

func (o *observer) check(ok bool, format string, args ...any) {
	if !ok {
		o.sim.failf("watch %d of %+v from %d, at %d: "+format, append([]any{o.number, o.spec, o.revision, o.has}, args...)...)
	}
}

func (o *observer) checkActive() {
	o.check(o.opened && !o.over && !o.paused, "called with opened=%v over=%v paused=%v", o.opened, o.over, o.paused)
	o.check(o.cluster == o.sim.store.id || o.sim.servers[0] == foreign, "served by another cluster")
}

func (o *observer) Audience() *engine.Audience { return nil }

func (o *observer) Open(h wire.Header) {
	o.sim.log.printf("watch %d is open at %d", o.number, h.Revision)
	o.check(!o.opened && !o.over, "opened twice, or after its end")
	o.check(o.spec.Key != forbiddenKey, "opened without permission")
	o.opened, o.cluster = true, o.sim.store.id
	switch {
	case o.revision != 0:
	case h.Revision == 0:
		o.has, o.vague = o.sim.store.rev, true
	default:
		o.check(o.calledAt <= h.Revision && h.Revision <= o.sim.store.rev,
			"began at %d, outside its call from %d to %d", h.Revision, o.calledAt, o.sim.store.rev)
		o.has = h.Revision
	}
}

func (o *observer) Deliver(b *batch.Batch, from int) (taken int) {
	o.checkActive()
	if !o.stuck && (!o.sim.faulty || !o.sim.chance(o.sim.pauseRate)) {
		o.take(b, from)
		return len(b.Events) - from
	}
	if first := b.Part(from, 1); !o.stuck && from+len(first.Events) < len(b.Events) && o.sim.chance(50) {
		o.take(first, 0)
		taken = len(first.Events)
	}
	o.paused = true
	if ev := b.Events[from+taken]; ev.PrevKv != nil {
		o.refusedAt = ev.Kv.ModRevision
	}
	o.sim.reached["pause"]++
	o.sim.log.printf("watch %d is full, and pauses", o.number)
	return taken
}

func (o *observer) take(b *batch.Batch, from int) {
	got := b.Events[from:]
	if o.sim.log != nil {
		o.sim.log.printf("watch %d gets %s", o.number, describeEvents(got))
	}
	if b.NoPrevKV { // which only a batch from a shared prefix is
		o.sim.reached["part"]++
	}
	if o.vague {
		o.has, o.vague = min(o.has, got[0].Kv.ModRevision-1), false
	}
	last := got[len(got)-1].Kv.ModRevision
	o.check(b.Header.Revision == last, "the header says %d and the last event %d", b.Header.Revision, last)
	want := o.sim.store.between(o.spec, o.has, last)
	for _, ev := range got {
		o.check(o.spec.PrevKV || ev.PrevKv == nil || b.NoPrevKV, "got a previous value that it did not ask for")
		o.check(!o.spec.PrevKV || ev.PrevKv != nil || ev.Kv.ModRevision != o.refusedAt, "got %v without its previous value, because of a pause", ev)
	}
	o.check(slices.EqualFunc(got, want, func(a, b *mvccpb.Event) bool { return a.Kv == b.Kv }), "got events %v, want %v", got, want)
	o.has, o.lastEvent = last, last
	o.sim.reached["event"]++
}

func (o *observer) Full() bool { return o.stuck }

func (o *observer) Progress(h wire.Header, _ uint64) bool {
	o.checkActive()
	if o.sim.faulty && o.sim.chance(o.sim.pauseRate) {
		o.full = true
		return false
	}
	o.sim.log.printf("watch %d gets progress at %d", o.number, h.Revision)
	o.check(h.Revision >= o.told && (h.Revision >= o.has || o.vague), "progress went back to %d", h.Revision)
	o.told = h.Revision
	o.notices++
	if o.sim.honest() {
		missed := o.sim.store.between(o.spec, o.has, h.Revision)
		o.check(len(missed) == 0, "progress to %d passed over %v", h.Revision, missed)
		o.has = h.Revision
		if !o.spec.ProgressNotify {
			o.check(o.notices <= o.asked, "got progress that nobody asked for")
			o.check(h.Revision >= o.askedAt || o.notices < o.asked, "progress to %d was asked for at %d", h.Revision, o.askedAt)
		}
		o.sim.reached["progress"]++
	}
	o.owed = o.owed && h.Revision < o.askedAt
	return true
}

func (o *observer) Checkpoint(h wire.Header) {
	o.checkActive()
	o.check(o.spec.ProgressNotify && o.sim.config.Checkpoints, "got a checkpoint that it did not ask for")
	o.check(h.Revision >= max(o.told, o.lastEvent), "a checkpoint went back to %d", h.Revision)
	o.check(h.Revision <= o.sim.store.rev, "got a checkpoint at %d, in the future", h.Revision)
	missed := o.sim.store.between(o.spec, o.has, h.Revision)
	o.check(len(missed) == 0, "a checkpoint at %d passed over %v", h.Revision, missed)
	o.told = h.Revision
	o.sim.reached["checkpoint"]++
}

func (o *observer) End(e engine.Ending) {
	if e.Err != nil {
		o.sim.log.printf("watch %d ends: %v", o.number, e.Err)
	} else {
		o.sim.log.printf("watch %d ends as compacted at %d", o.number, e.CompactRevision)
	}
	o.check(!o.over, "ended twice")
	o.over = true
	st := o.sim.store
	switch {
	case e.CompactRevision != 0:
		// At the very revision, etcd has lost previous values, and an old one may skip a delete.
		edge := o.has+1 == e.CompactRevision && (o.spec.PrevKV || !o.sim.honest())
		o.check(o.vague || edge || o.has+1 < e.CompactRevision, "ended by a compaction at %d that took nothing from it", e.CompactRevision)
		o.sim.reached["compacted"]++
	case errors.Is(e.Err, rpctypes.ErrPermissionDenied):
		o.check(o.spec.Key == forbiddenKey, "got another watch's error")
	case errors.Is(e.Err, errOversized):
		o.check(o.spec.Key == oversizedKey, "got another watch's error")
	case errors.Is(e.Err, wire.ErrClusterChanged) && o.lost > 0:
		o.sim.reached["rolled back"]++
	case errors.Is(e.Err, wire.ErrClusterChanged):
		o.check((o.opened && o.cluster != st.id) || (!o.opened && o.revision > 1), "ended for a change of cluster that did not concern it")
		o.sim.reached["replaced"]++
	default:
		o.check(errors.Is(e.Err, errFatal), "ended with %v", e.Err)
	}
}

func (o *observer) rolledBack(to int64) {
	o.lost, o.calledAt, o.askedAt = to+1, min(o.calledAt, to), min(o.askedAt, to)
	if o.vague {
		o.has = min(o.has, to)
	}
}

// checkEvents checks that o has been given every event so far.
func (o *observer) checkEvents() {
	o.checkActive()
	missed := o.sim.store.between(o.spec, o.has, math.MaxInt64)
	o.check(len(missed) == 0, "never got %v", missed)
}

// checkComplete is for a watch that is still open once everything has come to rest.
// Progress may wait for a refresh if the watch was ahead of its member when it was asked for.
func (o *observer) checkComplete(refreshed bool) {
	o.checkEvents()
	if st := o.sim.store; refreshed && o.spec.ProgressNotify && o.sim.config.Checkpoints && o.sim.honest() && o.has <= st.rev {
		o.check(o.told == st.rev, "its last checkpoint is %d, and the store is at %d", o.told, st.rev)
	}
	mayWait := !refreshed && (o.revision-1 > o.askedAt || len(o.sim.servers) > 1)
	o.check(!o.owed || mayWait || !o.sim.honest() || o.has > o.sim.store.rev, "never got the progress that it asked for")
}

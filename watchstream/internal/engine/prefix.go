package engine

import (
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A shared prefix is a feed that the engine owns. In place of subscribers it has parts: feeds whose
// ranges lie inside it, and that have no sources. So a part lags with the prefix, and can be compacted
// with it. That is why only prefixes that the user has named are shared.
//
// A feed becomes a part as it would join a twin: by a barrier, or once its own source is synced. The
// barrier names the whole prefix, since a user who may read that may read any part of it.

// sharedPrefix is what the feed of a shared prefix and its parts have in common.
type sharedPrefix struct {
	feed  *feed
	parts index
}

func (p *sharedPrefix) hasParts() bool { return p.parts.root != nil }

func (f *feed) isPrefix() bool { return f.prefix != nil && f.prefix.feed == f }

// covers reports whether a feed for inner could be a part of prefix. A part gets none of etcd's periodic
// notices, so one that wants them may be a part only if checkpoints take their place.
func (e *Engine) covers(prefix *wire.Spec, inner wire.Spec) bool {
	inner.ProgressNotify = inner.ProgressNotify && !e.config.Checkpoints
	return prefix.Covers(&inner)
}

// prefixSourceFor returns the source on s of the widest shared prefix that f could be a part of, or nil.
// If there is such a prefix and it has no source on s, it queues one if s is the place for it.
func (s *Stream) prefixSourceFor(f *feed) *source {
	e := s.engine
	if f.isPrefix() || !s.shares() || !s.server.TrustedProgress {
		return nil
	}
	for _, prefix := range e.config.SharedPrefixes {
		prefix.PrevKV = f.spec.PrevKV
		if !e.covers(&prefix, f.spec) || slices.Contains(s.deniedPrefixes, prefix.Key) {
			continue
		}
		if src := s.sharedSource(prefix, true); src != nil {
			return src
		}
		withPrevKV := prefix
		withPrevKV.PrevKV = true
		if src := s.sharedSource(withPrevKV, true); src != nil {
			return src
		}
		if (s.role != live && s.role != standby) || !e.mayRenewToken() {
			return nil
		}
		whole := &feed{spec: prefix, cursor: now, placement: measured, era: e.timeline.era}
		whole.prefix = &sharedPrefix{feed: whole}
		src := s.addSource(whole)
		s.makeShared(src)
		return src
	}
	return nil
}

// denyPrefix notes that the user may not read all of a shared prefix.
func (s *Stream) denyPrefix(key string) {
	if !slices.Contains(s.deniedPrefixes, key) {
		s.deniedPrefixes = append(s.deniedPrefixes, key)
		s.engine.config.PrefixDenied(key)
	}
}

// addPart makes f, which has no source and no news, a part of whole, or merges it into an equal part.
func (e *Engine) addPart(whole, f *feed) {
	if twin := whole.prefix.parts.get(&f.spec); twin != nil {
		e.merge(f, twin)
		return
	}
	// Its cursor may fall, so that later twins can join. Its subscribers' own keep them from any repeat.
	f.state, f.prefix, f.cursor = part, whole.prefix, whole.told()
	whole.prefix.parts.add(f)
	whole.grow(f.size)
}

// takePart takes one step in moving the parts of other to whole.
func (e *Engine) takePart(whole, other *feed) {
	f := other.prefix.parts.after(nil)
	if f.outbox != nil {
		f.step(e)
		return
	}
	f.leavePrefix()
	e.addPart(whole, f)
}

// leavePrefix makes the part f a feed of its own, with no source yet.
func (f *feed) leavePrefix() {
	whole := f.prefix.feed
	f.prefix.parts.remove(f)
	whole.grow(-f.size)
	f.state, f.prefix, f.cursor = active, nil, max(f.cursor, whole.told())
}

// prefixTelling is how far the first item in the outbox of a shared prefix has got.
type prefixTelling struct {
	// lastPart is the spec of the part that was told last, or nil.
	lastPart *wire.Spec
	// sorted counts the events that have been sorted into shares. receivers has the parts that have yet
	// to be given their share, in a fixed order, which a map's is not.
	sorted    int
	shares    map[*feed][]*mvccpb.Event
	receivers []*feed
}

// tellNextPart takes one step in passing n on to the parts of whole.
func (e *Engine) tellNextPart(whole *feed, n news) (done bool) {
	t := &whole.outbox.prefixTelling
	if n.kind == events {
		return e.splitNext(whole, n.batch)
	}
	f := whole.prefix.parts.after(t.lastPart)
	if f == nil {
		return true
	}
	t.lastPart = &f.spec
	switch {
	case n.kind == ended:
		// What ended the prefix may not apply to the part. So it gets its own answer from the server.
		f.leavePrefix()
		f.placement = measured
		e.place(f)
	case n.kind != checkpoint || f.spec.ProgressNotify:
		f.cursor = max(f.cursor, n.reaches)
		e.post(f, n)
	}
	return false
}

// splitNext finds the parts that want one more event of b. Once all are sorted, it posts one part its share.
func (e *Engine) splitNext(whole *feed, b *batch.Batch) (done bool) {
	t := &whole.outbox.prefixTelling
	if t.sorted < len(b.Events) {
		t.sort(&whole.prefix.parts, b.Events[t.sorted])
	} else {
		f := t.receivers[0]
		t.receivers = t.receivers[1:]
		if share := t.shares[f]; f.state == part {
			h := b.Header.At(share[len(share)-1].Kv.ModRevision)
			e.post(f, news{kind: events, batch: &batch.Batch{Header: h, Events: share, NoPrevKV: !f.spec.PrevKV}})
		}
	}
	return t.sorted == len(b.Events) && len(t.receivers) == 0
}

func (t *prefixTelling) sort(parts *index, ev *mvccpb.Event) {
	t.sorted++
	parts.root.holding(string(ev.Kv.Key), func(f *feed) {
		if f.spec.Filters(ev) {
			return
		}
		if t.shares == nil {
			t.shares = make(map[*feed][]*mvccpb.Event)
		}
		if t.shares[f] == nil {
			t.receivers = append(t.receivers, f)
		}
		t.shares[f] = append(t.shares[f], ev)
	})
}

package engine

import (
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// etcd catches a watcher up by maxHostLag revisions in each pass, ten passes a second, and each pass
// reads all of the history that is left. So when a shared prefix with many riders is far behind, the
// engine sends out scouts: watchers of the same range from later revisions, which one pass serves
// together. Each is cancelled after its first batch. The host takes those batches in order, and then
// begins again from where they have brought it.
//
// Scouts can fetch things twice, which the stock client never does. Each gets a further batch in every
// pass until its cancel arrives, and all that start in a lull get the same batch. So none is sent
// unless the link is idle between passes, and a party is large only if the last one was worth it.

const (
	minScouts, maxScouts = 4, 64
	// partyGrowth is the factor by which a party is larger or smaller than the one before.
	partyGrowth = 4
	// maxScoutedBatch is the size of a batch above which the link sets the pace, and not etcd.
	// Scouts could then only fetch things twice.
	maxScoutedBatch = 512 << 10
	// maxFoundBytes is the most that may wait for the host to reach it.
	maxFoundBytes = maxScouts * maxScoutedBatch
)

// party is the scouts of one host, in the order of their revisions.
type party struct {
	host   *feed
	scouts []*scout
	// span is how many revisions the host's latest batch covered. It is above zero while scouts wait to
	// be sent out, for the answer to a probe.
	span int64
	// ahead is set once scouts have brought the host beyond its own watcher.
	ahead bool
	// limit is how many scouts the latest party could have, or 0 if there has been none. gained and
	// wasted are the bytes since then that were and were not of use.
	limit, gained, wasted int
}

type scout struct {
	feed
	// found has every event from the scout's start up to the last of them, once it has reported.
	found []*mvccpb.Event
	bytes int // of found
}

func (p *party) scoutOf(f *feed) *scout {
	if i := slices.IndexFunc(p.scouts, func(sc *scout) bool { return &sc.feed == f }); i >= 0 {
		return p.scouts[i]
	}
	return nil
}

// discard notes that events came for a watcher that had been cancelled.
func (p *party) discard(events []*mvccpb.Event) {
	if p.limit > 0 && wellFormed(nil, events) {
		p.wasted += wire.Size(events...)
	}
}

// nextLimit returns how many scouts host may have. At first that is one for each pass that its riders'
// own watchers would need.
func (p *party) nextLimit(host *feed) int {
	switch {
	case p.limit == 0:
		return min(max(minScouts, int(host.size)/fewRiders), maxScouts)
	case p.wasted > p.gained:
		return p.limit / partyGrowth
	case p.wasted > p.gained/2:
		return p.limit
	default:
		return min(p.limit*partyGrowth, maxScouts)
	}
}

// planScouts is called when f has delivered events, and does nothing unless scouts are worth it.
func (s *Stream) planScouts(f *feed, events []*mvccpb.Event, head int64) {
	p := &s.conn.party
	if p.host == f {
		p.span = 0
	}
	if f.state != live || f.size <= fewRiders || len(p.scouts) > 0 || s.conn.dialect != wire.Etcd || !s.keeps(f) {
		return
	}
	// The riders may have heirs. Scouts would have f begin again on another stream, and nothing would end those.
	if f.hasRiders() && f.deck.closed && s.conn.heirs.Len() > 0 {
		return
	}
	revisions := 1
	for i := 1; i < len(events); i++ {
		if events[i].Kv.ModRevision != events[i-1].Kv.ModRevision {
			revisions++
		}
	}
	span := events[len(events)-1].Kv.ModRevision - events[0].Kv.ModRevision + 1
	if revisions >= maxHostLag && f.cursor+2*span < head && wire.Size(events...) <= maxScoutedBatch && p.nextLimit(f) >= minScouts {
		p.host, p.span, s.conn.wantAnswer = f, span, true
	}
}

// sendScouts is called after the answer to a create. If that has come before the host's next batch,
// which asks for another, then etcd's passes set the pace, and not the link.
func (s *Stream) sendScouts() {
	c, p := &s.conn, &s.conn.party
	if p.span == 0 || c.wantAnswer || c.inflight.Len() > 0 {
		return
	}
	f, span := p.host, p.span
	if p.span = 0; f.state != live || f.stream != s {
		return
	}
	*p = party{host: f, limit: p.nextLimit(f)}
	// Later batches are likely to span as much as the last. Where other keys are written too, they
	// are made to overlap, as a gap costs a pass.
	step := max(maxHostLag, span*4/5)
	for from := f.cursor + step; from+2*span < c.head && len(p.scouts) < p.limit; from += step {
		p.scouts = append(p.scouts, &scout{feed: feed{spec: f.spec, stream: s, from: from, cursor: from, createdAt: never, origin: scouting, state: unsent}})
	}
	c.scoutsUnsent = len(p.scouts) > 0
}

func (s *Stream) takeScouts(buf []wire.Request) []wire.Request {
	if s.conn.scoutsUnsent {
		s.conn.scoutsUnsent = false
		for _, sc := range s.conn.party.scouts {
			buf = append(buf, s.sendCreate(&sc.feed))
		}
	}
	return buf
}

// scouted takes the first batch of the scout f.
func (s *Stream) scouted(f *feed, events []*mvccpb.Event, h wire.Header) {
	f.sweep = needsSweep
	s.cancel(f)
	p := &s.conn.party
	sc := p.scoutOf(f)
	if sc == nil {
		return
	}
	sc.found, sc.bytes = events, wire.Size(events...)
	s.followScouts(h)
	held := 0
	for _, other := range p.scouts {
		held += other.bytes
	}
	if held > maxFoundBytes { // the host will have to fetch this itself
		p.wasted += sc.bytes
		sc.found, sc.bytes = nil, 0
	}
}

// followScouts gives the host what scouts have found, as far as that joins up with its cursor.
func (s *Stream) followScouts(h wire.Header) {
	p := &s.conn.party
	host := p.host
	for len(p.scouts) > 0 && host.state == live && host.stream == s && !s.over() {
		sc := p.scouts[0]
		if sc.from > host.cursor {
			break
		}
		if sc.found == nil && sc.state != gone { // it is on its way, unless there is nothing to find
			return
		}
		p.scouts[0], p.scouts = nil, p.scouts[1:]
		if sc.found == nil { // it was refused or ended, or its batch was too large to hold
			continue
		}
		news := sc.found[batch.FirstAfter(sc.found, host.cursor):]
		gained := wire.Size(news...)
		p.gained, p.wasted = p.gained+gained, p.wasted+sc.bytes-gained
		if len(news) > 0 {
			p.ahead = true
			s.accept(host, news, h)
		}
	}
	if p.ahead && host.state == live && host.stream == s && !s.over() { // its own watcher is far behind now
		p.ahead = false
		s.cancel(host)
		s.engine.requeue(host, resumed)
	}
}

// recallScouts cancels those that have found nothing.
func (s *Stream) recallScouts() {
	for _, sc := range s.conn.party.scouts {
		if sc.state == live {
			sc.sweep = needsSweep
			s.cancel(&sc.feed)
		}
	}
	s.conn.party, s.conn.scoutsUnsent = party{}, false
}

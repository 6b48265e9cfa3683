package engine

import (
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// etcd catches a watcher up by maxHostLag revisions in each pass, ten passes a second, and each pass
// reads all of the history that is left. So when a shared prefix with many riders is far behind, the
// engine sends out scouts: watchers of the same range from later revisions, which one pass serves
// together. Each is cancelled after its first batch. The host takes those batches in order, and then
// begins again from where they have brought it.

const (
	maxScouts = 64
	// maxScoutedBatch is the size of a batch above which the link sets the pace, and not etcd.
	// Scouts could then only fetch things twice.
	maxScoutedBatch = 512 << 10
)

// party is the scouts of one host, in the order of their revisions.
type party struct {
	host   *feed
	scouts []*scout
}

type scout struct {
	feed
	// found has every event from the scout's start up to the last of them, once it has reported.
	found []*mvccpb.Event
}

func (p *party) scoutOf(f *feed) *scout {
	if i := slices.IndexFunc(p.scouts, func(sc *scout) bool { return &sc.feed == f }); i >= 0 {
		return p.scouts[i]
	}
	return nil
}

// sendScouts is called when f has delivered events, and does nothing unless scouts are worth it.
func (s *Stream) sendScouts(f *feed, events []*mvccpb.Event, head int64) {
	p := &s.conn.party
	if f.state != live || f.size <= fewRiders || len(p.scouts) > 0 || s.conn.dialect != wire.Etcd || !s.keeps(f) {
		return
	}
	revisions := 1
	for i := 1; i < len(events); i++ {
		if events[i].Kv.ModRevision != events[i-1].Kv.ModRevision {
			revisions++
		}
	}
	if revisions < maxHostLag || wire.Size(events...) > maxScoutedBatch {
		return
	}
	// Later batches are likely to span as much as this one. Where other keys are written too, they
	// are made to overlap, as a gap costs a pass.
	span := events[len(events)-1].Kv.ModRevision - events[0].Kv.ModRevision + 1
	step := max(maxHostLag, span*4/5)
	p.host = f
	for from := f.cursor + step; from+2*span < head && len(p.scouts) < maxScouts; from += step {
		p.scouts = append(p.scouts, &scout{feed: feed{spec: f.spec, stream: s, from: from, cursor: from, createdAt: never, origin: scouting, state: unsent}})
	}
	s.conn.scoutsUnsent = len(p.scouts) > 0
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
	if sc := s.conn.party.scoutOf(f); sc != nil {
		sc.found = events
		s.followScouts(h)
	}
}

// followScouts gives the host what scouts have found, as far as that joins up with its cursor.
func (s *Stream) followScouts(h wire.Header) {
	p := &s.conn.party
	host, followed := p.host, false
	for len(p.scouts) > 0 && host.state == live && host.stream == s && !s.over() {
		sc := p.scouts[0]
		if sc.from > host.cursor {
			break
		}
		if sc.found == nil { // it is on its way, unless there is nothing to find
			return
		}
		p.scouts[0], p.scouts = nil, p.scouts[1:]
		if sc.found[len(sc.found)-1].Kv.ModRevision > host.cursor {
			s.accept(host, sc.found, h)
			followed = true
		}
	}
	if followed && host.state == live && host.stream == s && !s.over() { // its own watcher is far behind now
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

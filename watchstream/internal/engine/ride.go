package engine

import (
	"iter"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A feed whose range lies inside that of a live feed, its host, needs no watch on the server. It is
// then a rider: it keeps its spec and its subscribers, takes its events from the host's, and goes
// wherever the host goes.
//
// An error that ends the host may not apply to its riders. So they are unloaded: each becomes a feed
// of its own again, and gets its own answer from the server.

// deck is the riders of one host.
type deck struct {
	host   *feed
	riders feedList
	index  index
	// closed is set once the riders have begun to leave. No others may board then.
	closed bool
}

// carrier returns the feed that is on the server for f: its host, or f itself.
func (f *feed) carrier() *feed {
	if f.state == riding {
		return f.deck.host
	}
	return f
}

func (f *feed) hasRiders() bool { return f.state != riding && f.deck != nil }

// everyone yields the subscribers of f, and then those of its riders.
func (f *feed) everyone() iter.Seq[*Subscriber] {
	return func(yield func(*Subscriber) bool) {
		for sub := range f.subscribers.All() {
			if !yield(sub) {
				return
			}
		}
		if !f.hasRiders() {
			return
		}
		for rider := range f.deck.riders.All() {
			for sub := range rider.subscribers.All() {
				if !yield(sub) {
					return
				}
			}
		}
	}
}

// riderFor returns the rider of f with that spec, and makes one if needed. The caller must give it a
// subscriber at once.
func (f *feed) riderFor(spec wire.Spec) *feed {
	if f.deck == nil {
		f.deck = &deck{host: f}
	}
	rider := f.deck.index.get(&spec)
	if rider == nil {
		rider = &feed{spec: spec, state: riding, deck: f.deck, cursor: now}
		f.deck.riders.Push(rider)
		f.deck.index.add(rider, 0)
	}
	return rider
}

// alight takes a rider off its host. That leaves it in the state gone, with the host's stream and
// cursor.
func (f *feed) alight() {
	d := f.deck
	host := d.host
	host.stream.disinherit(f)
	d.riders.Remove(f)
	d.index.remove(f)
	if d.riders.Empty() {
		host.deck = nil
	}
	host.size -= f.size
	f.state, f.deck, f.stream, f.cursor = gone, nil, host.stream, host.cursor
}

const (
	// maxHostLag is how many revisions etcd gives a watcher at a time when it is behind.
	maxHostLag = 1000
	// fewRiders is how many watchers etcd catches up in one pass over its history.
	fewRiders = 512
)

// shed unloads the riders of f if they cannot wait for a hand-over. With a watch of its own, a quiet
// key stays up to date even while a busy range falls behind. As a rider it lags with its host, and can
// be compacted with it. But with more than fewRiders, catching up through the host is still quicker.
func (s *Stream) shed(f *feed) {
	if f.hasRiders() && s.withholdsCheckpoints() {
		s.engine.unload(f)
	}
	if !f.hasRiders() || s.keeps(f) {
		return
	}
	lags := s.conn.head-f.cursor > maxHostLag
	// No hand-over ends without progress, which etcd withholds while a watcher is behind.
	stuck := lags || s.conn.dialect != wire.Etcd || s.conn.progress.pause > 1
	if f.subscribers.Empty() && stuck {
		f.sweep = noSweep // a sweep would fetch all that is queued, which the stock client's cancel does not
		s.engine.unload(f)
	} else if lags && f.size <= fewRiders {
		s.engine.unload(f)
	}
}

// unload has the riders of f begin again as feeds of their own.
func (e *Engine) unload(f *feed) {
	for f.hasRiders() {
		rider := f.deck.riders.Front()
		rider.alight()
		if f.size == 0 {
			e.drop(f)
		}
		e.requeue(rider, displaced)
		e.pace()
	}
}

// deliverToRiders gives each rider of f its part of b, and reports whether any had one.
func (s *Stream) deliverToRiders(f *feed, b *batch.Batch) bool {
	d := f.deck
	parts := make(map[*feed][]*mvccpb.Event)
	var riders []*feed // in a fixed order, which a map's is not
	for _, ev := range b.Events {
		d.index.root.holding(string(ev.Kv.Key), func(n *node) bool {
			if rider := n.feed; !rider.spec.Filters(ev) {
				if parts[rider] == nil {
					riders = append(riders, rider)
				}
				parts[rider] = append(parts[rider], ev)
				s.engine.config.steps++
			}
			return true
		})
		s.engine.pace()
	}
	for rider := range paced(s, slices.Values(riders)) {
		if events := parts[rider]; rider.state == riding {
			s.offerAll(rider, &batch.Batch{
				Header: b.Header.At(events[len(events)-1].Kv.ModRevision), Events: events,
				Borrowed: true, NoPrevKV: !rider.spec.PrevKV,
			})
		}
	}
	return len(riders) > 0
}

package engine

import (
	"iter"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A feed whose range lies inside a shared prefix needs no watch on the server. It is a rider of the
// prefix's feed, its host: it keeps its spec and its subscribers, takes its events from the
// host's, and goes wherever the host goes. So it also lags with the host, and can be compacted with it.
// That is why no other feed is ever a host, however wide it is.
//
// An error that ends the host may not apply to its riders. So they are unloaded: each becomes a feed
// of its own again, and gets its own answer from the server.

// deck is the riders of one host.
type deck struct {
	host   *feed
	riders feedList
	index  index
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
		f.deck.index.add(rider)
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

// deliverToRiders gives each rider of f its part of b.
func (s *Stream) deliverToRiders(f *feed, b *batch.Batch) {
	d := f.deck
	parts := make(map[*feed][]*mvccpb.Event)
	var riders []*feed // in a fixed order, which a map's is not
	for _, ev := range b.Events {
		d.index.root.holding(string(ev.Kv.Key), func(rider *feed) {
			if !rider.spec.Filters(ev) {
				if parts[rider] == nil {
					riders = append(riders, rider)
				}
				parts[rider] = append(parts[rider], ev)
				s.engine.config.steps++
			}
		})
		s.engine.pace()
	}
	for rider := range paced(s, slices.Values(riders)) {
		if events := parts[rider]; rider.state == riding {
			s.offerAll(rider, &batch.Batch{
				Header: b.Header.At(events[len(events)-1].Kv.ModRevision), Events: events,
				NoPrevKV: !rider.spec.PrevKV,
			})
		}
	}
}

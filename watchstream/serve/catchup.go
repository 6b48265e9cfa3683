package serve

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A watch with history to fetch has a watcher of its own on etcd until it has caught up. After a restart
// every client has such watches, so etcd would get the load that the proxy is there to spare it. The first
// such watch of a range therefore starts at once, and those that follow it closely wait and start together.

const (
	// catchUpPeriod is the longest wait. It is the period at which etcd sends history.
	catchUpPeriod = 100 * time.Millisecond
	// catchUpSpan is how far apart the revisions of watches that start together may be. etcd sends that many
	// revisions in one period, so none of them waits longer for its events on account of another.
	catchUpSpan = 1000
)

// twinKey is the same for watches that can share a watcher.
type twinKey struct {
	group string
	spec  wire.Spec
}

// catchUps gathers the watches of all streams that have history to fetch.
type catchUps struct {
	mu sync.Mutex
	// waiting has a key for each kind of watch that has started in this period, with those that wait for
	// the next. It is nil while no period is running.
	waiting map[twinKey][]delivery.Opening[watch]
}

func (g *catchUps) open(key twinKey, o delivery.Opening[watch]) {
	first := g.add(key, o)
	if first {
		delivery.Open(key.spec, o)
	}
}

// add has o wait, unless it is the first of its kind in this period.
func (g *catchUps) add(key twinKey, o delivery.Opening[watch]) (first bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	twins, started := g.waiting[key]
	if started {
		g.waiting[key] = append(twins, o)
	} else {
		g.noteStarted(key)
	}
	return !started
}

// noteStarted begins a period, unless one is running. The mutex must be held.
func (g *catchUps) noteStarted(key twinKey) {
	if g.waiting == nil {
		g.waiting = make(map[twinKey][]delivery.Opening[watch])
		time.AfterFunc(catchUpPeriod, g.endPeriod)
	}
	g.waiting[key] = nil
}

func (g *catchUps) endPeriod() {
	for key, twins := range g.takeWaiting() {
		slices.SortFunc(twins, func(a, b delivery.Opening[watch]) int { return cmp.Compare(a.Revision, b.Revision) })
		for len(twins) > 0 {
			n := 1
			for n < len(twins) && twins[n].Revision-twins[0].Revision < catchUpSpan {
				n++
			}
			delivery.Open(key.spec, twins[:n]...)
			twins = twins[n:]
		}
	}
}

// takeWaiting returns the watches that are to start now. They count as the first of the next period.
func (g *catchUps) takeWaiting() map[twinKey][]delivery.Opening[watch] {
	g.mu.Lock()
	defer g.mu.Unlock()
	taken := g.waiting
	g.waiting = nil
	for key, twins := range taken {
		if len(twins) > 0 {
			g.noteStarted(key)
		}
	}
	return taken
}

package serve

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A watch with history to fetch has a watcher of its own on etcd until it has caught up. After a restart
// every client has such watches, so etcd would get the load that the proxy is there to spare it. The first
// such watch of a range therefore starts at once, and those that follow it closely wait until it has
// caught up, and then start together.

const (
	// catchUpPeriod is the period at which etcd sends history. No watch waits for more than maxCatchUpPeriods.
	catchUpPeriod, maxCatchUpPeriods = 100 * time.Millisecond, 5
	// catchUpSpan is how far apart the revisions of watches that start together may be. etcd sends that many
	// revisions in one period, so none of them waits longer for its events on account of another.
	catchUpSpan = 1000
)

// twinKey is the same for watches that can share a watcher.
type twinKey struct {
	group string
	spec  wire.Spec
}

type opening = delivery.Opening[watch]

// catchUps gathers the watches of all streams that have history to fetch.
type catchUps struct {
	mu sync.Mutex
	// recent has an entry for each kind of watch that has started in this period, or that has twins
	// waiting. It is nil while no period is running.
	recent map[twinKey]*catchUp
}

// catchUp is a watch that has started, and its twins that wait for it.
type catchUp struct {
	started opening
	waiting []opening
	periods int
}

func (g *catchUps) open(key twinKey, o opening) {
	first := g.add(key, o)
	if first {
		delivery.Open(key.spec, o)
	}
}

// add has o wait, unless it is the first of its kind.
func (g *catchUps) add(key twinKey, o opening) (first bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if c := g.recent[key]; c != nil {
		c.waiting = append(c.waiting, o)
		return false
	}
	g.keep(key, &catchUp{started: o})
	return true
}

// keep begins a period, unless one is running. The mutex must be held.
func (g *catchUps) keep(key twinKey, c *catchUp) {
	if g.recent == nil {
		g.recent = make(map[twinKey]*catchUp)
		time.AfterFunc(catchUpPeriod, g.endPeriod)
	}
	g.recent[key] = c
}

func (g *catchUps) endPeriod() {
	for key, twins := range g.takeDue() {
		slices.SortFunc(twins, func(a, b opening) int { return cmp.Compare(a.Revision, b.Revision) })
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

// takeDue returns the watches that are to start now. Later twins wait for those in turn.
func (g *catchUps) takeDue() map[twinKey][]opening {
	g.mu.Lock()
	defer g.mu.Unlock()
	recent, due := g.recent, make(map[twinKey][]opening)
	g.recent = nil
	for key, c := range recent {
		c.periods++
		switch {
		case len(c.waiting) == 0:
		case c.periods < maxCatchUpPeriods && c.fetching():
			g.keep(key, c)
		default:
			due[key] = c.waiting
			g.keep(key, &catchUp{started: c.waiting[0]})
		}
	}
	return due
}

func (c *catchUp) fetching() bool {
	stage := c.started.Outlet.Status(c.started.Tap).Stage
	return stage == engine.Opening || stage == engine.CatchingUp
}

// Package core is the implementation of a Watcher. It holds the mutex, ties watches to their contexts,
// and does the engine's I/O: it runs the gRPC streams, each with one sender and one receiver, and the
// engine's jobs.
package core

import (
	"runtime"
	"sync"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
)

// slice is how many watches a long job deals with before it lets go of the mutex.
const slice = 256

// Config is what a [Pool] works with.
type Config struct {
	Engines  engine.Config
	Router   route.Router
	Reporter *report.Reporter
}

// Counters is what has happened to the streams of a [Pool].
type Counters struct {
	Stalled            int
	Reconnects, Stalls uint64
}

// Pool holds the engines of one Watcher, and their streams.
type Pool struct {
	Config
	goroutines sync.WaitGroup

	// mu guards what follows, and all engines. Nothing blocks under it.
	mu       sync.Locker
	groups   map[string]*group // by GroupKey
	counters Counters
	// rangeGroups counts the groups that are set apart for a range: see [Pool.outletGroup].
	rangeGroups int
	// working is set while a goroutine runs the engines' jobs.
	working bool
}

// NewPool returns a pool whose engines are guarded by mu.
func NewPool(mu sync.Locker, config Config) *Pool {
	p := &Pool{Config: config, mu: mu, groups: make(map[string]*group)}
	p.Engines.Jobs = engine.Jobs{Slice: slice, Wake: p.startWork}
	return p
}

func (p *Pool) startWork() {
	if !p.working {
		p.working = true
		p.goroutines.Go(p.work)
	}
}

func (p *Pool) work() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.Engines.Jobs.Work() {
		// Let the consumers that this has woken run now, or another watch's would queue behind them all.
		p.mu.Unlock()
		runtime.Gosched()
		p.mu.Lock()
	}
	p.working = false
}

// rest lets other goroutines take the mutex.
func (p *Pool) rest() {
	p.mu.Unlock()
	p.mu.Lock()
}

// Counters returns the present figures.
func (p *Pool) Counters() (Counters, engine.Counters) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.counters, p.Engines.Counters
}

// Streams describes every stream. It lets go of the mutex after each slice of engines.
func (p *Pool) Streams() (all []engine.Summary) {
	p.mu.Lock()
	defer p.mu.Unlock()
	n := 0
	for _, g := range p.groups {
		all = g.engine.AppendSummaries(all)
		if n++; n%slice == 0 {
			p.rest()
		}
	}
	return all
}

// Wait waits for the pool's goroutines, which end with the last watch.
func (p *Pool) Wait() { p.goroutines.Wait() }

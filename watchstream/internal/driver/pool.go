// Package driver does the engine's I/O: it runs the gRPC streams, each with one sender
// and one receiver, and opens them again when they break.
package driver

import (
	"sync"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/members"
	"github.com/watchstream/etcdwatch/watchstream/internal/report"
)

// Config is what a [Pool] works with.
type Config struct {
	Engines  engine.Config
	Members  *members.Client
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
}

// NewPool returns a pool whose engines are guarded by mu.
func NewPool(mu sync.Locker, config Config) *Pool {
	return &Pool{Config: config, mu: mu, groups: make(map[string]*group)}
}

// RequestProgress passes the request to the engine for the given [GroupKey], if there is one.
func (p *Pool) RequestProgress(key string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if g := p.groups[key]; g != nil {
		g.engine.RequestProgress()
	}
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
		if n++; n%p.Engines.Slice == 0 {
			p.Engines.Rest()
		}
	}
	return all
}

// Wait waits for the pool's goroutines, which end with the last watch.
func (p *Pool) Wait() { p.goroutines.Wait() }

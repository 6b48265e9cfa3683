package mirror

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/core"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	requestTimeout = time.Second

	// Each limitInterval allows a few probes, since with a password each costs etcd a login, and a few
	// requests that go unanswered, since grpc-proxy logs an error for each.
	limitInterval   = 30 * time.Second
	probeLimit      = 8
	unansweredLimit = 8
)

// progress requests notices for one watch, and knows whose can be trusted. That is decided for each
// member, because a cluster has several releases during an upgrade, and a Watcher moves between them.
type progress struct {
	ctx    context.Context // the watch's
	remote *remote

	// member sent the watch's latest response. It is zero before the first.
	member atomic.Uint64
	// requested is set once a notice has been requested, and answered once a trusted one has come.
	requested, answered atomic.Bool

	mu sync.Mutex
	// trusted has the members whose answer to a probe showed wire.Capabilities.TrustedProgress.
	trusted map[uint64]bool

	// Only the chaser uses the rest, which starts afresh at intervalEnd.
	intervalEnd        time.Time
	probes, unanswered int
	probed             map[uint64]bool
}

func newProgress(ctx context.Context, r *remote) *progress {
	return &progress{ctx: ctx, remote: r, trusted: make(map[uint64]bool), probed: make(map[uint64]bool)}
}

// heardFrom takes the member id of a response, which grpc-proxy leaves out of some.
func (p *progress) heardFrom(member uint64) {
	if member != 0 {
		p.member.Store(member)
	}
}

// trusts reports whether a notice from the member follows all events up to its revision.
func (p *progress) trusts(member uint64) bool {
	if p.remote.overtaken.Load() {
		return false
	}
	if core.HasPrivateProgress(p.ctx) {
		return true // watchstream's Watcher has probed the member, and passes on no other notice.
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.trusted[member]
}

// expected reports whether a request is likely to be answered.
func (p *progress) expected() bool { return p.answered.Load() && p.trusts(p.member.Load()) }

// request asks for a notice if it can be trusted and may be answered. Where it can overtake events it is
// not even requested, because etcd's own Watcher would resume from it and lose them.
func (p *progress) request() {
	if time.Now().After(p.intervalEnd) {
		p.intervalEnd, p.probes, p.unanswered = time.Now().Add(limitInterval), 0, 0
		clear(p.probed)
	}
	member := p.member.Load()
	if !p.trusts(member) {
		p.lookFor(member)
	}
	if !p.trusts(member) {
		return
	}
	if !p.answered.Load() {
		if p.unanswered == unansweredLimit {
			return
		}
		p.unanswered++
	}
	if p.ctx.Err() != nil {
		return // etcd's Watcher would open a stream for the request, and never close it.
	}
	ctx, cancel := context.WithTimeout(p.ctx, requestTimeout)
	defer cancel()
	p.requested.Store(true)
	_ = p.remote.watcher.RequestProgress(ctx) // A failure is as good as silence, which the chaser expects.
}

// lookFor probes until the wanted member has answered. The client chooses where a probe goes, and takes
// its endpoints in turn. With other requests in between, every probe could go to the same one.
func (p *progress) lookFor(wanted uint64) {
	if wanted == 0 || p.remote.overtaken.Load() {
		return
	}
	for !p.probed[wanted] && p.probes < probeLimit {
		p.probes++
		member, capabilities := p.remote.probe(p.ctx)
		if member == 0 {
			// A probe that fails may have held up reads for its whole timeout, so the next one waits.
			p.probes, p.intervalEnd = probeLimit, time.Now().Add(2*probeTimeout)
			return
		}
		p.learn(member, capabilities)
		if p.ctx.Err() != nil {
			return
		}
	}
}

func (p *progress) learn(member uint64, capabilities wire.Capabilities) {
	p.probed[member] = true
	p.mu.Lock()
	defer p.mu.Unlock()
	p.trusted[member] = capabilities.TrustedProgress
}

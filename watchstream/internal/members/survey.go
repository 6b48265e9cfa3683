package members

import (
	"context"
	"slices"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// Complaint describes a stream that looks unwell.
type Complaint struct {
	Symptom health.Symptom
	Status  engine.Status
	// Peer is the address that the stream is connected to.
	Peer string
	// Target is a revision that a healthy member has reached.
	Target int64
	// Tick is the unit of the survey's time limits.
	Tick time.Duration

	// Replay and ReplayLimit are for a silent stream: see [Router.clogs].
	Replay      []wire.Request
	ReplayLimit time.Duration
}

// Verdict is the result of a survey.
type Verdict struct {
	// Unfounded is set if nothing is wrong with the stream.
	Unfounded bool
	// Better is where it should go, or nil if there is no such place. The receiver owns it.
	Better *Link
}

// finding is what a survey learnt of one endpoint.
type finding struct {
	link *Link // nil if it did not answer
	// same is set if it is the stream's own member, or cannot be told from it.
	same    bool
	healthy bool
	clogged bool
}

// Survey examines every endpoint, until ctx ends at the latest. The link in its
// verdict has the values of streamCtx, and lasts until that ends.
func (r *Router) Survey(ctx, streamCtx context.Context, c Complaint) Verdict {
	endpoints := []string{""}
	if r.client != nil {
		endpoints = r.client.Endpoints()
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan finding)
	for _, endpoint := range endpoints {
		go func() { results <- r.examine(ctx, streamCtx, endpoint, c) }()
	}
	var findings []finding
	for range endpoints {
		f := <-results
		findings = append(findings, f)
		if f.healthy && c.Symptom == health.Unconnected {
			cancel() // there is no member of its own to hear from first
		}
	}
	verdict := judge(c.Symptom, findings)
	for _, f := range findings {
		if f.link != verdict.Better {
			f.link.Close()
		}
	}
	return verdict
}

func judge(symptom health.Symptom, findings []finding) Verdict {
	streamWorks := symptom == health.Behind || symptom == health.Isolated
	noneHealthy := !slices.ContainsFunc(findings, func(f finding) bool { return f.healthy })
	for _, f := range findings {
		slowLink := f.clogged && (f.healthy || noneHealthy) // and not a member that is stuck
		if slowLink || (streamWorks && f.same && f.healthy) {
			return Verdict{Unfounded: true}
		}
	}
	for _, acceptable := range []func(finding) bool{
		func(f finding) bool { return f.healthy && !f.same },
		func(f finding) bool { return f.healthy },
		// Any answer beats none: a cluster without a leader still serves watches,
		// and one that was replaced must be reached for its watches to be ended.
		func(f finding) bool { return f.link != nil && !streamWorks },
	} {
		if i := slices.IndexFunc(findings, acceptable); i >= 0 {
			return Verdict{Better: findings[i].link}
		}
	}
	return Verdict{}
}

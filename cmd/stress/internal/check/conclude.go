package check

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

// conclude is the last step.
func conclude(ctx context.Context, limit time.Duration, endpoints []*endpoint, w *writer) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()

	// Every endpoint has had a whole step to reach this revision, so only it can be held against one.
	due := lastRevision(w.writes)
	for _, e := range endpoints {
		due = max(due, e.quorumRevision)
	}
	// The figure in the table is measured from the present, which is read before any endpoint is
	// asked. Otherwise a busy cluster's members would all seem to be behind whichever was asked last.
	present := due
	if len(w.candidates) > 0 {
		ctx, cancel := context.WithTimeout(ctx, limit/4)
		header, _ := cmp.Or(w.via, w.candidates[0]).quorumRead(ctx, w.prefix)
		cancel()
		present = max(present, header.GetRevision())
	}

	each(ctx, limit, endpoints, func(ctx context.Context, e *endpoint) {
		if e.client == nil {
			return
		}
		s := e.standing(ctx)
		if s.revision != 0 && present != 0 {
			e.behind = new(max(present-s.revision, 0))
		}
		if e.stall != nil && e.failure == nil {
			e.failure = diagnose(*e.stall, s, due, present)
			e.leaderless = s.leaderless
		}
	})
}

// A standing is what an endpoint says of itself at the end.
type standing struct {
	answers, leaderless bool
	revision            int64 // zero if it gave none
}

// standing asks in two ways, as grpc-proxy's probe has no revision, and not every user may ask for a status.
func (e *endpoint) standing(ctx context.Context) standing {
	var status *pb.StatusResponse
	var statusErr error
	var call sync.WaitGroup
	call.Go(func() { status, statusErr = e.status(ctx) })
	answer, err := e.probe(clientv3.WithRequireLeader(ctx))
	leaderless := is(err, rpctypes.ErrGRPCNoLeader)
	if leaderless {
		answer, err = e.probe(ctx)
	}
	call.Wait()

	e.takeStatus(status)
	return standing{
		answers:    err == nil || statusErr == nil || is(statusErr, rpctypes.ErrGRPCPermissionDenied, rpctypes.ErrGRPCUserEmpty),
		leaderless: leaderless || status != nil && status.GetLeader() == 0,
		revision:   cmp.Or(answer.GetHeader().GetRevision(), status.GetHeader().GetRevision()),
	}
}

// diagnose finds the cause of a stall.
func diagnose(stalled stall, s standing, due, present int64) *failure {
	switch {
	case s.leaderless:
		return &failure{result.NoLeader, noLeader}
	case !s.answers:
		return &failure{result.Silent, fmt.Sprintf("is silent: it took a connection, but %v, and answers nothing now", stalled)}
	case s.revision != 0 && s.revision < due:
		gap := result.Count(int(present-s.revision), "revision", "revisions")
		return &failure{result.Behind, fmt.Sprintf("is behind by %s: it %v", gap, stalled)}
	}
	switch stalled.step {
	case loggingIn, reading:
		return &failure{result.NoQuorum, fmt.Sprintf("%v: its leader does not hear it, or it is overloaded or being defragmented", stalled)}
	case replaying:
		return &failure{result.NoHistory, stalled.String()}
	case reporting:
		return &failure{result.NoProgress, stalled.String()}
	default:
		return &failure{result.Withholds, fmt.Sprintf("answers but withholds events: it %v", stalled)}
	}
}

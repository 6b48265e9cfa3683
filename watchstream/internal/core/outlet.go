package core

import (
	"context"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// maxRangeGroups is how many groups may be set apart for a range. kube-apiserver needs about 60.
	maxRangeGroups = 128
	// maxTokenWait is how long a server that answers probes may take to check a remote client's token,
	// beyond twice the time that it took for the first probe.
	maxTokenWait = 2 * time.Second
)

var errTokenHeld = status.Error(codes.Unavailable, "watchstream: etcd neither accepts nor refuses the token: log in again")

// NewOutlet returns an outlet for watches with the outgoing metadata of ctx. wake is called whenever it
// has more to take, and must not block.
func NewOutlet[T any](ctx context.Context, w *Watcher, client *delivery.Client, wake func()) *delivery.Outlet[T] {
	// A group of their own keeps what remote clients do from the streams of the Watcher's callers.
	key := "outlet" + GroupKey(ctx)
	md, _ := metadata.FromOutgoingContext(ctx)
	hasToken := md[rpctypes.TokenFieldNameGRPC] != nil || md[rpctypes.TokenFieldNameSwagger] != nil
	return delivery.NewOutlet[T](w.hub, client, func(first wire.Spec) *engine.Engine {
		g := w.pool.outletGroup(ctx, key, first)
		g.remoteToken = hasToken
		return g.engine
	}, wake)
}

// outletGroup returns the group for an outlet that begins with the given watch.
//
// One delete can send a watch every value in its range, and all else on the stream waits meanwhile.
// Clients that know this open a stream for each such watch. So outlets that begin with the same one get a
// group for themselves, while there are few such groups.
func (p *Pool) outletGroup(ctx context.Context, key string, first wire.Spec) *group {
	inPrefix := slices.ContainsFunc(p.Engines.SharedPrefixes, func(prefix wire.Spec) bool {
		return prefix.Covers(&wire.Spec{Key: first.Key, End: first.End})
	})
	if !first.PrevKV || first.End == "" || inPrefix {
		return p.group(ctx, key)
	}
	rangeKey := fmt.Sprintf("%s %q %q", key, first.Key, first.End)
	if g := p.groups[rangeKey]; g != nil {
		return g
	}
	if p.rangeGroups == maxRangeGroups {
		return p.group(ctx, key)
	}
	g := p.group(ctx, rangeKey)
	g.forRange = true
	p.rangeGroups++
	return g
}

// awaitTokenCheck fails a stream whose token etcd holds, as it does after a restore with a simple token
// from before. Only the remote client can get another, and it does so when its stream ends.
func (s *stream) awaitTokenCheck(elapsed time.Duration) {
	if !s.group.remoteToken || !s.inEngine.AwaitsTokenCheck() {
		return
	}
	s.tokenWait += elapsed
	if s.tokenWait >= maxTokenWait+2*s.probeTook {
		s.inEngine.Fail(errTokenHeld)
	}
}

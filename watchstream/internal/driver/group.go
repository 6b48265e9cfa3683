package driver

import (
	"context"
	"fmt"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// group is the watches that have the same outgoing gRPC metadata, and so can share a
// stream. It is its engine's [engine.Host].
type group struct {
	pool *Pool
	key  string
	// values is the first caller's context, without its deadline or cancellation.
	values context.Context
	engine *engine.Engine
}

// GroupKey returns the same key for two contexts if their outgoing metadata is the same, or differs
// only in which informer it names. The key may hold a token, so it must never be logged.
func GroupKey(ctx context.Context) string {
	md, _ := metadata.FromOutgoingContext(ctx)
	if len(md) == 0 {
		return ""
	}
	if md[wire.InformerKey] != nil {
		md[wire.InformerKey] = nil
	}
	return fmt.Sprintf("%q", map[string][]string(md)) // fmt sorts the keys
}

func requiresLeader(ctx context.Context) bool {
	md, _ := metadata.FromOutgoingContext(ctx)
	values := md.Get(rpctypes.MetadataRequireLeaderKey)
	return len(values) > 0 && values[0] == rpctypes.MetadataHasLeader
}

// Engine returns the engine for the given [GroupKey]. If there is none, it starts one whose streams
// carry the values of ctx. The mutex must be held.
func (p *Pool) Engine(ctx context.Context, key string) *engine.Engine {
	g := p.groups[key]
	if g == nil {
		g = &group{pool: p, key: key, values: context.WithoutCancel(ctx)}
		g.engine = engine.New(&p.Engines, g)
		p.groups[key] = g
	}
	return g.engine
}

// Start implements [engine.Host].
func (g *group) Start(core *engine.Stream) engine.Driver {
	s := newStream(g.values, g.pool, core)
	g.pool.goroutines.Go(s.run)
	return s
}

// Idle implements [engine.Host].
func (g *group) Idle() {
	if g.pool.groups[g.key] == g {
		delete(g.pool.groups, g.key)
	}
}

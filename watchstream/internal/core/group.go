package core

import (
	"context"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	minBackoff = 20 * time.Millisecond
	maxBackoff = time.Second
	// noticeTime is how long gRPC is given, after it has failed a stream, to say that the connection is
	// down. An attempt that began before that would be made again, and would have logged in for nothing.
	noticeTime = time.Millisecond
)

// group is the watches that have the same outgoing gRPC metadata, and so can share a
// stream. It is its engine's [engine.Host].
type group struct {
	pool *Pool
	key  string
	// values is the first caller's context, without its deadline or cancellation.
	values context.Context
	engine *engine.Engine
	// remoteToken is set if its token is a remote client's. forRange is set if it counts in Pool.rangeGroups.
	remoteToken, forRange bool

	// reconnecting is set from when a stream is given up until another connects.
	reconnecting bool
	// retries counts the attempts in a row that soon followed another. The latest began at lastRetry.
	retries   int
	lastRetry time.Time
	backoff   backoff.Backoff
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
	return p.group(ctx, key).engine
}

func (p *Pool) group(ctx context.Context, key string) *group {
	g := p.groups[key]
	if g == nil {
		g = &group{pool: p, key: key, values: context.WithoutCancel(ctx), backoff: backoff.Backoff{First: minBackoff, Limit: maxBackoff}}
		g.engine = engine.New(&p.Engines, g)
		p.groups[key] = g
	}
	return g
}

// Start implements [engine.Host].
func (g *group) Start(inEngine *engine.Stream, apartFrom engine.Driver) engine.Driver {
	s := newStream(g, inEngine)
	if other, ok := apartFrom.(*stream); ok {
		s.opening.ApartFrom = other.seat
	}
	var delay time.Duration
	if g.reconnecting || s.opening.FreshToken {
		delay = g.retryDelay()
	}
	g.pool.goroutines.Go(func() { s.run(delay) })
	return s
}

// retryDelay returns how long to wait before an attempt that follows a failure. The first hardly waits.
func (g *group) retryDelay() time.Duration {
	if time.Since(g.lastRetry) >= maxBackoff {
		g.retries = 0
		g.backoff.Reset()
	}
	delay := noticeTime
	if g.retries > 0 {
		delay = g.backoff.Next()
	}
	g.retries++
	g.lastRetry = time.Now().Add(delay)
	return delay
}

// Idle implements [engine.Host].
func (g *group) Idle() {
	if g.pool.groups[g.key] != g {
		return
	}
	delete(g.pool.groups, g.key)
	if g.forRange {
		g.pool.rangeGroups--
	}
}

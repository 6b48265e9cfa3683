package core

import (
	"context"
	"sync/atomic"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
)

// privateWatch is a watch that was opened with a context from [WithPrivateProgress]. It is the only
// subscriber of its audience.
type privateWatch struct {
	*watch
	audience engine.Audience
}

// Audience implements [engine.Sink].
func (p *privateWatch) Audience() *engine.Audience { return &p.audience }

// privateSlot is where such a context keeps its latest watch.
type privateSlot = atomic.Pointer[privateWatch]

type privateKey struct{}

// WithPrivateProgress returns a context for one watch and its progress requests. Those requests send a
// notice to that watch alone, which lets informers share a stream without waking each other. The notice
// always follows the events that it covers: a server that cannot promise so is not asked. etcd's own
// Watcher ignores the context, and so does this one unless it has outgoing gRPC metadata.
func WithPrivateProgress(ctx context.Context) context.Context {
	return context.WithValue(ctx, privateKey{}, new(privateSlot))
}

// HasPrivateProgress reports whether a [Watcher] has taken a watch with a context from [WithPrivateProgress].
func HasPrivateProgress(ctx context.Context) bool {
	slot, _ := ctx.Value(privateKey{}).(*privateSlot)
	return slot != nil && slot.Load() != nil
}

// privateSlotOf returns nil unless ctx is from [WithPrivateProgress]. An informer's context always has
// metadata, so the lookup is skipped for the empty group.
func privateSlotOf(ctx context.Context, group string) *privateSlot {
	if group == "" {
		return nil
	}
	slot, _ := ctx.Value(privateKey{}).(*privateSlot)
	return slot
}

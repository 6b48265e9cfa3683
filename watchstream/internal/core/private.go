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
// notice to that watch alone, which lets informers share a stream without waking each other. etcd's
// own Watcher ignores it.
func WithPrivateProgress(ctx context.Context) context.Context {
	return context.WithValue(ctx, privateKey{}, new(privateSlot))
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

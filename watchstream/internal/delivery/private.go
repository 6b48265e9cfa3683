package delivery

import (
	"context"
	"sync/atomic"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
)

// private is the watch that was opened with a context from [WithPrivateProgress].
type private struct {
	watch    atomic.Pointer[watch]
	audience engine.Audience
}

type privateKey struct{}

// WithPrivateProgress returns a context for one watch and its progress requests. Those requests send a
// notice to that watch alone, which lets informers share a stream without waking each other. etcd's
// own Watcher ignores it.
func WithPrivateProgress(ctx context.Context) context.Context {
	return context.WithValue(ctx, privateKey{}, new(private))
}

// privateOf returns nil unless ctx is from [WithPrivateProgress]. An informer's context always has
// metadata, so the lookup is skipped for the empty group.
func privateOf(ctx context.Context, group string) *private {
	if group == "" {
		return nil
	}
	p, _ := ctx.Value(privateKey{}).(*private)
	return p
}

// RequestPrivateProgress requests progress for the watch of a context from [WithPrivateProgress]. For
// any other context it does nothing and reports false.
func (h *Hub) RequestPrivateProgress(ctx context.Context, group string) bool {
	p := privateOf(ctx, group)
	if p == nil {
		return false
	}
	h.Lock()
	defer h.Unlock()
	if wt := p.watch.Load(); wt != nil && wt.scope.hub == h {
		wt.engine.RequestProgress(wt.audience)
	}
	return true
}

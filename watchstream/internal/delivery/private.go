package delivery

import (
	"context"
	"sync/atomic"
)

// private is the watch that was opened with a context from [WithPrivateProgress].
type private struct {
	watch atomic.Pointer[watch]
}

type privateKey struct{}

// WithPrivateProgress returns a context for one watch and for its progress requests, which are
// to wake no other. It lets informers share a stream, and is nothing to etcd's own Watcher.
func WithPrivateProgress(ctx context.Context) context.Context {
	return context.WithValue(ctx, privateKey{}, new(private))
}

// privateOf returns nil for any other context. That of an informer has metadata, and so a group.
func privateOf(ctx context.Context, group string) *private {
	if group == "" {
		return nil
	}
	p, _ := ctx.Value(privateKey{}).(*private)
	return p
}

// RequestPrivateProgress reports false, and does nothing, unless ctx is from [WithPrivateProgress].
func (h *Hub) RequestPrivateProgress(ctx context.Context, group string) bool {
	p := privateOf(ctx, group)
	if p == nil {
		return false
	}
	h.Lock()
	defer h.Unlock()
	if wt := p.watch.Load(); wt != nil && wt.scope.hub == h {
		wt.engine.RequestProgressFor(&wt.subscriber)
	}
	return true
}

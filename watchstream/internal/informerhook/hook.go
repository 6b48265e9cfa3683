// Package informerhook lets discovery, and tests in other packages, reach into an informer
// without adding to its public API.
package informerhook

import (
	"context"
	"time"
)

// Hooks belong to one informer. A duration of zero keeps the default.
type Hooks struct {
	// StallTimeout is how long a watch may withhold an event that a read waits for.
	StallTimeout time.Duration
	// Heartbeat is the longest time between two reads of etcd.
	Heartbeat time.Duration

	// Backlogs is set by the informer. It returns the bytes that wait for all
	// subscribers, and how many subscribers are due a resync.
	Backlogs func() (bytes, resyncsDue int)
}

type key struct{}

// With returns a context that gives h to the informer that is started with it.
func With(ctx context.Context, h *Hooks) context.Context { return context.WithValue(ctx, key{}, h) }

// From returns the hooks of ctx, or else new ones that change nothing.
func From(ctx context.Context) *Hooks {
	if h, ok := ctx.Value(key{}).(*Hooks); ok {
		return h
	}
	return new(Hooks)
}

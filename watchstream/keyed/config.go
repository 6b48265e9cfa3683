package keyed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"
)

const (
	defaultConcurrency = 16
	defaultMaxPending  = 4096
)

// Config describes a Dispatcher of events of type E. Only Handle is required.
type Config[E any] struct {
	// Handle handles one event. Its context ends when Stop gives up waiting.
	// To try a failed event again, set Retry and return the error. Do not wait
	// inside Handle: that holds one of the Concurrency places.
	Handle func(ctx context.Context, key string, event E) error

	// OnError receives each error that Handle returns, and each panic as a
	// *PanicError. It runs before the key's next attempt or event, and
	// concurrently for different keys. By default the key and the error go to
	// [slog.Default].
	OnError func(key string, event E, err error)

	// Retry, if not nil, has failed events tried again. &Retry{} gives the
	// defaults. Without it, a failed event is reported and the key moves on.
	Retry *Retry

	// Concurrency is the most handlers that run at once. The default is 16.
	Concurrency int

	// MaxPending is the most events that wait for a handler, over all keys.
	// At the bound Submit blocks. The default is 4,096.
	MaxPending int

	// Window, if positive, collapses a burst: a key's event waits this long,
	// and until its handler starts, any later event of the key replaces it.
	// A replacement does not extend the wait, so a key that never falls quiet
	// is still handled. A later event also replaces one that waits to be retried
	// or is delayed. Set Window if only a key's latest state matters.
	Window time.Duration
}

func (c Config[E]) withDefaults() (Config[E], error) {
	switch {
	case c.Handle == nil:
		return c, errors.New("keyed: Config.Handle is nil")
	case c.Concurrency < 0:
		return c, fmt.Errorf("keyed: Config.Concurrency is %d: it must not be negative", c.Concurrency)
	case c.MaxPending < 0:
		return c, fmt.Errorf("keyed: Config.MaxPending is %d: it must not be negative", c.MaxPending)
	case c.Window < 0:
		return c, fmt.Errorf("keyed: Config.Window is %v: it must not be negative", c.Window)
	}
	c.Concurrency = cmp.Or(c.Concurrency, defaultConcurrency)
	c.MaxPending = cmp.Or(c.MaxPending, defaultMaxPending)
	if c.OnError == nil {
		c.OnError = logError[E]
	}
	var err error
	if c.Retry != nil {
		c.Retry, err = c.Retry.withDefaults()
	}
	return c, err
}

// logError leaves the event out, because values may be secrets.
func logError[E any](key string, _ E, err error) {
	attrs := []slog.Attr{slog.String("key", key), slog.String("error", err.Error())}
	if p, ok := errors.AsType[*PanicError](err); ok {
		attrs = append(attrs, slog.String("stack", string(p.Stack)))
	}
	slog.LogAttrs(context.Background(), slog.LevelError, "keyed: handler failed", attrs...)
}

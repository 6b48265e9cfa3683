package merge

import (
	"context"
	"errors"
	"fmt"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A Source is one watch of a Merger. It holds a function that opens the watch,
// and not an open channel, so that the Merger can cancel the watch's context.
type Source struct {
	// Name labels the source's items. It must be unique and not empty.
	Name string
	// Open starts the watch. Like [clientv3.Watcher.Watch], it may block until
	// ctx ends, and must release everything it holds once ctx has ended.
	Open func(ctx context.Context) clientv3.WatchChan
}

// Watch returns the Source that calls w.Watch with key and opts.
// A *clientv3.Client is a Watcher.
func Watch(name string, w clientv3.Watcher, key string, opts ...clientv3.OpOption) Source {
	if cli, ok := w.(*clientv3.Client); w == nil || ok && (cli == nil || cli.Watcher == nil) {
		return Source{Name: name} // New reports it.
	}
	// Wrappers such as etcd's namespace append to the options that they are
	// given, which must not write to an array that other sources share.
	opts = slices.Clip(slices.Clone(opts))
	return Source{Name: name, Open: func(ctx context.Context) clientv3.WatchChan {
		return w.Watch(ctx, key, opts...)
	}}
}

func validate(sources []Source) error {
	if len(sources) == 0 {
		return errors.New("merge: no sources: pass at least one")
	}
	names := make(map[string]bool, len(sources))
	for i, s := range sources {
		switch {
		case s.Name == "":
			return fmt.Errorf("merge: source %d has no name", i)
		case names[s.Name]:
			return fmt.Errorf("merge: two sources are named %q", s.Name)
		case s.Open == nil:
			return fmt.Errorf("merge: source %q has a nil Watcher or Open function", s.Name)
		}
		names[s.Name] = true
	}
	return nil
}

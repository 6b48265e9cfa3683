package informer

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// ErrOutsidePrefix is returned by Get for a key that the informer does not
// cover, about which "not found" could be false.
var ErrOutsidePrefix = errors.New("informer: the key is outside the prefix")

// Get returns a key and whether it exists, as [Informer.Snapshot] would.
func (inf *Informer) Get(ctx context.Context, key string, opts ...ReadOption) (KeyValue, bool, error) {
	s, err := inf.snapshotFor(ctx, key, opts)
	if err != nil {
		return KeyValue{}, false, err
	}
	kv, ok := s.Get(key)
	return kv, ok, nil
}

// snapshotFor returns a snapshot in which to look up key.
func (inf *Informer) snapshotFor(ctx context.Context, key string, opts []ReadOption) (*Snapshot, error) {
	switch prefix := inf.mirror().Prefix(); {
	case inf.mirror().SingleKey() && key != prefix:
		return nil, fmt.Errorf("%w: the informer follows only %q, not %q", ErrOutsidePrefix, prefix, key)
	case !strings.HasPrefix(key, prefix):
		return nil, fmt.Errorf("%w: %q does not begin with %q", ErrOutsidePrefix, key, prefix)
	}
	return inf.Snapshot(ctx, opts...)
}

// Snapshot returns the prefix with every write that finished before the call,
// or with [Stale] the local copy as it is. Either way it waits for the first
// list. While etcd is unavailable, a consistent read waits until ctx ends.
func (inf *Informer) Snapshot(ctx context.Context, opts ...ReadOption) (*Snapshot, error) {
	var cfg readConfig
	if err := applyOptions(&cfg, opts); err != nil {
		return nil, err
	}
	read := inf.mirror().Consistent
	if cfg.stale {
		read = inf.mirror().Latest
	}
	s, err := read(ctx)
	return (*Snapshot)(s), err
}

// WaitRevision returns a snapshot at or after a revision, such as that of the
// caller's own write. The revision need not have touched the prefix, nor exist
// yet. If the copy has already reached it, etcd is not contacted.
func (inf *Informer) WaitRevision(ctx context.Context, revision int64) (*Snapshot, error) {
	if revision < 0 {
		return nil, fmt.Errorf("informer: WaitRevision(%d): the revision must not be negative", revision)
	}
	s, err := inf.mirror().WaitRevision(ctx, revision)
	return (*Snapshot)(s), err
}

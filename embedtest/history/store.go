package history

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// readRevision reads one key under the prefix, which is cheap and needs no
// other permission.
func (h *History) readRevision(ctx context.Context) (int64, error) {
	resp, err := h.store.Get(ctx, h.prefix+"\x00", clientv3.WithCountOnly())
	if err != nil {
		return 0, fmt.Errorf("history: read the store's revision: %w", err)
	}
	return resp.Header.Revision, nil
}

// resolveThrough reads each revision up to last that holds the horizon back.
func (h *History) resolveThrough(ctx context.Context, last int64) error {
	for {
		h.mu.Lock()
		rev, ok := h.truth.nextDoubt()
		h.mu.Unlock()
		if !ok || rev > last {
			return nil
		}
		changes, err := h.readChanges(ctx, rev)
		if err != nil && !errors.Is(err, rpctypes.ErrCompacted) {
			return fmt.Errorf("history: read revision %d: %w", rev, err)
		}
		h.mu.Lock()
		h.truth.resolve(rev, changes, err == nil)
		h.mu.Unlock()
	}
}

// readChanges compares the keys at rev with those just before it.
func (h *History) readChanges(ctx context.Context, rev int64) ([]change, error) {
	before, err := h.store.Get(ctx, h.prefix, clientv3.WithPrefix(), clientv3.WithRev(rev-1), clientv3.WithKeysOnly())
	if err != nil {
		return nil, err
	}
	at, err := h.store.Get(ctx, h.prefix, clientv3.WithPrefix(), clientv3.WithRev(rev))
	if err != nil {
		return nil, err
	}
	var changes []change
	present := make(map[string]bool, len(at.Kvs))
	for _, kv := range at.Kvs {
		present[string(kv.Key)] = true
		if kv.ModRevision == rev {
			changes = append(changes, change{key: string(kv.Key), value: hash(kv.Value)})
		}
	}
	for _, kv := range before.Kvs {
		if !present[string(kv.Key)] {
			changes = append(changes, change{key: string(kv.Key), deleted: true})
		}
	}
	return changes, nil
}

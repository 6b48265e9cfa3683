package mirror

import (
	"context"
	"sync"
	"time"
)

// A barrier is one linearizable read of etcd's revision, shared by every reader
// that joined it before it was sent. A consistent read then waits for the copy
// to reach that revision.
type barrier struct {
	done chan struct{}
	// The rest is set before done is closed.
	epoch    *epoch // the epoch that revision belongs to
	revision int64
	err      error
}

// barriers keeps one barrier in flight while the next collects readers. A
// reader must not join the one in flight: etcd may have answered it before a
// write that the reader has to see.
type barriers struct {
	remote *remote
	store  *store
	wake   bell
	raised bell // rung when an epoch's wanted revision has risen

	mu   sync.Mutex
	next *barrier
}

func newBarriers(r *remote, s *store) *barriers {
	return &barriers{remote: r, store: s, wake: newBell(), raised: newBell()}
}

// join may be called only after the first list.
func (bs *barriers) join() *barrier {
	bs.mu.Lock()
	defer bs.mu.Unlock()
	if bs.next == nil {
		bs.next = &barrier{done: make(chan struct{})}
		bs.wake.ring()
	}
	return bs.next
}

func (bs *barriers) seal() *barrier {
	bs.mu.Lock()
	defer bs.mu.Unlock()
	b := bs.next
	bs.next = nil
	return b
}

func (bs *barriers) run(ctx context.Context) {
	for {
		select {
		case <-bs.wake:
			bs.resolve(ctx, bs.seal())
		case <-ctx.Done():
			return
		}
	}
}

func (bs *barriers) resolve(ctx context.Context, b *barrier) {
	defer close(b.done)
	before, began := bs.store.current(), time.Now()
	known := max(before.revision, before.epoch.wanted.Load().revision)
	header, err := bs.remote.present(ctx, before.at(known))
	b.epoch, b.revision, b.err = before.epoch, header.GetRevision(), err
	if err == nil && !b.epoch.ended() && b.revision > known {
		b.epoch.wanted.Store(&target{revision: b.revision, roundTrip: time.Since(began)})
		bs.raised.ring()
	}
}

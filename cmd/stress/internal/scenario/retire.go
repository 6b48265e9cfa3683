package scenario

import (
	"context"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A tenure is the life of a watch that will be replaced.
//
// The history forgives a cancelled watch whatever it had yet to deliver. So a
// replaced watch is cancelled only once it has all that was written to it until
// then. One that never gets there stays open, and its events count as lost.
type tenure struct {
	key    string
	opened time.Duration // when Watch had returned
	cancel context.CancelFunc

	mu        sync.Mutex
	delivered int64  // the revision of its latest event
	owed      int64  // the revision that it must deliver before it goes
	gone      func() // not nil from retire until it is cancelled
}

func (t *tenure) see(resp clientv3.WatchResponse) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.delivered = max(t.delivered, lastRevision(resp))
	t.endIfDone()
}

// retire cancels the watch and calls gone, as soon as it has delivered last. A
// write that began before the watch was open is not waited for.
func (t *tenure) retire(last *lastWrite, gone func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last != nil && last.began > t.opened {
		t.owed = last.rev
	}
	t.gone = gone
	t.endIfDone()
}

func (t *tenure) endIfDone() {
	if t.gone != nil && t.delivered >= t.owed {
		t.cancel()
		t.gone()
		t.gone = nil
	}
}

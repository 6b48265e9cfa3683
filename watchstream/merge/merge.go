// Package merge delivers several etcd watches, from one cluster or many, on one
// channel. Each watch is called a source. It works with any [clientv3.Watcher].
//
// # Guarantees
//
//   - Each item names its source, and each source keeps its order. There is no
//     order between sources.
//   - Sources take turns, so a busy one starves no other. A source that is slow
//     to open delays no other.
//   - A source's last item says why it ended. The other sources go on, and the
//     channel closes after the last one has ended.
//   - [Merger.Stop] never waits for the consumer. It cancels every source, closes
//     the channel and waits for the Merger's goroutines.
//
// A Merger holds one response per source. Whatever else a slow consumer has not
// read stays in the source's Watcher.
package merge

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// openGrace is how long Stop waits for a cancelled Open. The wait has a limit
// because an Open may ignore its context, or may itself be calling Stop.
const openGrace = time.Second

// ErrSourceClosed is the Err of a source whose channel closed without giving a
// reason, as it does when its Watcher is closed.
var ErrSourceClosed = errors.New("merge: the source's watch was closed")

var errNilChannel = errors.New("merge: the source's Open function returned a nil channel")

// An Item is one response of one source, or the news that the source has ended.
type Item struct {
	// Source is the name of the source.
	Source string
	// Response is the response as the watch gave it. It is the zero value if
	// the watch ended without one.
	Response clientv3.WatchResponse
	// Err is set on the last item of a source and on no other. It is the
	// watch's own error, not wrapped, or else ErrSourceClosed.
	Err error
}

// A Merger is a set of running watches. Its methods are safe for concurrent use.
type Merger struct {
	// items is unbuffered. Blocked senders are served first come, first served,
	// and a source has one sender, so sources take turns.
	items  chan Item
	cancel context.CancelFunc

	opening atomic.Int64  // sources whose Open has not returned
	opened  chan struct{} // closed when opening reaches zero
	done    chan struct{} // closed last, when Stop may return
}

// New opens the sources in the background and merges them until they have all
// ended, Stop is called or ctx ends. The sources' contexts derive from ctx.
func New(ctx context.Context, sources ...Source) (*Merger, error) {
	if err := validate(sources); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	m := &Merger{
		items:  make(chan Item),
		cancel: cancel,
		opened: make(chan struct{}),
		done:   make(chan struct{}),
	}
	m.opening.Store(int64(len(sources)))

	var senders sync.WaitGroup
	for _, s := range sources {
		senders.Go(func() { m.forward(ctx, s) })
	}
	go func() {
		senders.Wait()
		cancel()
		close(m.items)
		select {
		case <-m.opened:
		case <-time.After(openGrace):
		}
		close(m.done)
	}()
	return m, nil
}

// Items returns the merged channel.
func (m *Merger) Items() <-chan Item { return m.items }

// Opened returns a channel that is closed once every source has been opened or
// has failed to open. A write made after that is seen by the watches.
func (m *Merger) Opened() <-chan struct{} { return m.opened }

// Stop cancels every source and discards what has not been delivered. When it
// returns, the channel of items is closed and no goroutine is left. It may be
// called many times, and from any goroutine.
//
// Stop waits for sources that are still opening, but for one second at most. An
// Open function that takes longer to notice the end of its context keeps its
// goroutine until it returns, which [Merger.Opened] reports.
func (m *Merger) Stop() {
	m.cancel()
	<-m.done
}

// forward sends one source's items. Stop waits for it without a limit, so it runs
// none of the caller's code, and whenever it blocks it also waits for ctx.
func (m *Merger) forward(ctx context.Context, s Source) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	var watch clientv3.WatchChan
	select {
	case watch = <-m.open(ctx, s):
	case <-ctx.Done():
		return
	}
	if watch == nil {
		m.send(ctx, Item{Source: s.Name, Err: errNilChannel})
		return
	}
	for {
		select {
		case resp, ok := <-watch:
			item := Item{Source: s.Name, Response: resp, Err: resp.Err()}
			if !ok {
				item.Err = ErrSourceClosed
			}
			if !m.send(ctx, item) || item.Err != nil {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

func (m *Merger) open(ctx context.Context, s Source) <-chan clientv3.WatchChan {
	result := make(chan clientv3.WatchChan, 1)
	go func() {
		watch := s.Open(ctx)
		if m.opening.Add(-1) == 0 {
			close(m.opened)
		}
		result <- watch // It has room, so the goroutine ends at once.
	}()
	return result
}

func (m *Merger) send(ctx context.Context, item Item) bool {
	// Stop closes the watches. The consumer must not see that as sources that failed.
	if ctx.Err() != nil {
		return false
	}
	select {
	case m.items <- item:
		return true
	case <-ctx.Done():
		return false
	}
}

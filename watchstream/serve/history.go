package serve

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// readTime is how long a stream waits for etcd to say which revisions it has.
	readTime = time.Second
	// compactionMemory is how long what one stream has learnt of compaction serves the others.
	compactionMemory = time.Second
)

var errCannotRead = errors.New("serve: the Watcher has no connection to read on")

// history finds out which revisions etcd has. All streams of a server share it, and each reads with its
// own client's token.
type history struct {
	// conn is nil if the Watcher has nothing but a Watch service.
	conn *grpc.ClientConn
	// highest is the highest revision that any stream has seen.
	highest atomic.Int64

	// turn has room for one, and guards the rest. Unlike a mutex, it can be waited for with a deadline.
	turn chan struct{}
	// Revisions up to lastCompacted are compacted, and those from firstKept on are not, until expiry.
	lastCompacted, firstKept int64
	expiry                   time.Time
}

func (h *history) saw(revision int64) {
	for old := h.highest.Load(); revision > old; old = h.highest.Load() {
		h.highest.CompareAndSwap(old, revision)
	}
}

// mayBePast reports whether a watch from revision is likely to have history to fetch.
func (h *history) mayBePast(revision int64) bool {
	highest := h.highest.Load()
	return revision > 0 && (revision <= highest || highest == 0)
}

// read makes a quorum read of key at revision, and returns the cluster's present revision.
func (h *history) read(ctx context.Context, key string, revision int64) (present int64, err error) {
	if h.conn == nil {
		return 0, errCannotRead
	}
	request := &pb.RangeRequest{Key: []byte(key), RangeEnd: []byte(wire.OnlyKey(key)), Revision: revision, CountOnly: true}
	resp, err := pb.NewKVClient(h.conn).Range(ctx, request, clientcompat.NoRetry()...)
	return resp.GetHeader().GetRevision(), rpctypes.Error(err)
}

// compacted reports whether revision is compacted. Each read narrows what is unknown, so n questions in
// random order take about log n reads.
func (h *history) compacted(ctx context.Context, key string, revision int64) (bool, error) {
	select {
	case h.turn <- struct{}{}:
		defer func() { <-h.turn }()
	case <-ctx.Done():
		return false, ctx.Err()
	}
	if now := time.Now(); now.After(h.expiry) {
		h.lastCompacted, h.firstKept, h.expiry = 0, math.MaxInt64, now.Add(compactionMemory)
	}
	if revision > h.lastCompacted && revision < h.firstKept {
		switch _, err := h.read(ctx, key, revision); {
		case err == nil:
			h.firstKept = revision
		case errors.Is(err, rpctypes.ErrCompacted):
			h.lastCompacted = revision
		default:
			return false, err
		}
	}
	return revision <= h.lastCompacted, nil
}

// checkRestore ends the watch of t, which has opened at the revision in h, if it may be resuming a history
// that was proved lost just now. It may as well be of the new history. So it ends as if the cluster had been
// compacted, and the reason does not begin as a proof does, on which our client would end all its watches.
func (c *session) checkRestore(t *tap, h wire.Header) (ended bool, err error) {
	w := &t.State
	if w.resume >= h.Revision {
		return false, nil
	}
	firstSafe, proof := c.server.router.LostHistory(w.resume)
	if proof == nil {
		return false, nil
	}
	cause := fmt.Errorf("watchstream: the revision may be of a lost history: %w", proof)
	c.endOnEtcd(t, cause)
	return true, c.sendCompacted(w, h, firstSafe, cause.Error())
}

// checkStart returns an error if w, which has opened at the revision in h, resumes from a history that is
// lost. That is so if the cluster lacks a revision which it once had. Any other watch that is ahead of
// its member is on one that lags, or waits for a revision that is still to come.
func (c *session) checkStart(w *watch, h wire.Header) (present wire.Header, lost error) {
	had := w.resume - 1
	if had <= max(h.Revision, c.checked) || had > c.server.history.highest.Load() {
		return h, nil
	}
	ctx, cancel := context.WithTimeout(c.upstream, readTime)
	defer cancel()
	for range wire.Witnesses {
		revision, err := c.server.history.read(ctx, c.readableKey, 0)
		if err != nil { // the stream's other watches are not to wait for the same failure
			revision = c.server.history.highest.Load()
		}
		if revision >= had {
			c.checked = revision
			return h, nil
		}
		h = h.At(revision)
	}
	return h, fmt.Errorf("%w: it was at revision %d and is now at %d", wire.ErrClusterChanged, had, h.Revision)
}

// forgetHistory forgets the revisions that the stream has seen, since the cluster may have lost them.
func (c *session) forgetHistory() {
	c.header, c.checked, c.progress.told = c.header.At(0), 0, 0
	c.progress.recount(wire.Header{})
}

package serve

import (
	"context"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// A client resumes each watch after the last response that it got for it. For a quiet watch that may be
// long ago, and compacted. So before the server tells a client to reconnect, it asks etcd for progress,
// stops the watches, sends what is queued, and sends progress to those that need it.

const (
	// progressTime is how long a stream that is leaving waits for progress. After that, each watch gets the
	// revision that it is known to have reached.
	progressTime = time.Second
	// leaveTime is how long all of it may take, which matters if the client does not read.
	leaveTime = progressTime + readTime + time.Second
)

// leave begins to end the stream with err, which tells the client to reconnect. From now on no request is
// answered: the client would take the answer for that of an earlier one, or for all its watches.
func (c *session) leave(err error) {
	if c.leaving != nil {
		return
	}
	c.leaving, c.progressDeadline = err, time.After(progressTime)
	time.AfterFunc(leaveTime, func() { c.fail(err) })
	c.progress.waiting = 0
	c.endQuestion()
	c.requestProgress()
}

// finishLeaving returns the error to end the stream with.
func (c *session) finishLeaving() error {
	c.outlet.Close()
	for notices := make([]notice, 0, turn); ; {
		var err error
		if notices, err = c.sendNotices(notices); err != nil {
			return err
		}
		if len(notices) == 0 {
			break
		}
	}
	if err := c.sendLastProgress(); err != nil {
		return err
	}
	return c.leaving
}

// sendLastProgress sends progress to each watch that takes it periodically, or would resume from a compacted
// revision. If etcd will not say what is compacted, as when the token has lapsed, that may be any.
func (c *session) sendLastProgress() error {
	ctx, cancel := context.WithTimeout(c.upstream, readTime)
	defer cancel()
	var unknown error
	mayBeCompacted := func(revision int64) (compacted bool) {
		if unknown == nil {
			compacted, unknown = c.server.history.compacted(ctx, c.readableKey, revision)
		}
		return compacted || unknown != nil
	}
	for t := range c.ids.All() {
		w := &t.State
		if w.phase != live && w.phase != interrupted {
			continue
		}
		reached := c.outlet.Status(t).Revision
		var needed bool
		if reached > w.resume {
			needed = w.progressNotify || mayBeCompacted(w.resume)
		} else { // progress neither goes back nor names a revision that is still to come
			needed = w.progressNotify && reached >= max(1, w.resume-1) && reached <= c.header.Revision
		}
		if !needed {
			continue
		}
		if err := c.sendProgress(w, c.header.At(reached)); err != nil {
			return err
		}
	}
	return nil
}

func (c *session) sendProgress(w *watch, h wire.Header) error {
	w.resume = h.Revision + 1
	c.server.history.saw(h.Revision) // or after a restore, the watch would pass for one from a revision to come
	return c.sendResponse(response(h, w.id))
}

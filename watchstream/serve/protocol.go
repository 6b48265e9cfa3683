package serve

import (
	"cmp"
	"errors"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// phase is how far the client knows a watch to have come.
type phase uint8

const (
	queued      phase = iota // earlier requests have yet to be answered
	due                      // its create is the next to be answered
	live                     // it has been created
	interrupted              // it has ended, and the client is about to be told to resume it on another stream
	compacted                // it has ended, and as with etcd its id is taken until it is cancelled
	gone
)

// watch is the sender's record of one.
type watch struct {
	// id is the one that the client asked for, until it is live.
	id int64
	// resume is the revision from which etcd's client would resume it.
	resume int64
	// held has its notices for as long as it is queued.
	held []notice
	// counted is the tally that has counted its answer to a progress request.
	counted                  uint64
	keys                     int
	phase                    phase
	fragment, progressNotify bool
}

// answerRequests reports whether it has left any that could be answered.
func (c *session) answerRequests() (more bool, err error) {
	for range turn {
		r, ok := c.nextRequest()
		switch {
		case !ok:
			return false, nil
		case r.kind == wire.Cancel:
			err = c.cancel(r.id)
		case r.kind == wire.Progress:
			c.requestProgress()
		case r.tap == nil:
			err = c.refuse(c.server.quota.explain(r.refusal), c.header)
		default:
			err = c.announce(r.tap)
		}
		if err != nil {
			return false, err
		}
	}
	return true, nil
}

// announce sends what has been held for t, which begins with the answer to its create.
func (c *session) announce(t *tap) (err error) {
	held := t.State.held
	defer c.outlet.Release(held)
	t.State.phase, t.State.held = due, nil
	for i := 0; i < len(held) && err == nil; i++ {
		err = c.take(held[i])
	}
	return err
}

func (c *session) take(n notice) error {
	w := &n.Tap.State
	switch {
	case w.phase == queued:
		if w.held = append(w.held, c.outlet.Keep(n)); len(w.held) > 1 {
			return nil
		}
		more, err := c.answerRequests()
		if more {
			c.ring()
		}
		return err
	case w.phase > live:
		return nil
	case n.Kind == delivery.Finished:
		return c.finished(n.Tap, n.Ending)
	case n.Kind == delivery.Opened && c.progress.live == 0: // no watch was there to tell of a restore
		c.forgetHistory()
	}
	c.saw(n.Batch.Header)
	switch n.Kind {
	case delivery.Opened:
		return c.openedOnEtcd(n.Tap, n.Batch.Header)
	case delivery.Answer:
		return c.answered(w, n.Question, n.Batch.Header)
	default:
		c.progress.told = max(c.progress.told, n.Batch.Header.Revision)
		return c.sendEvents(w, n.Batch, n.From)
	}
}

func (c *session) saw(h wire.Header) {
	c.header = h.At(max(h.Revision, c.header.Revision))
	c.server.history.saw(h.Revision)
}

// openedOnEtcd tells the client of t, and ends it at once if it resumes from a history that is lost.
func (c *session) openedOnEtcd(t *tap, h wire.Header) error {
	if c.readableKey == "" {
		if spec := c.outlet.Status(t).Spec; spec != (wire.Spec{}) { // or else t has ended since
			c.readableKey = spec.Start()
		}
	}
	if err := c.opened(t, h); err != nil || t.State.phase != live {
		return err
	}
	if ended, err := c.checkRestore(t, h); ended {
		return err
	}
	present, lost := c.checkStart(&t.State, h)
	if lost == nil {
		return nil
	}
	c.endOnEtcd(t, lost)
	return c.sendLost(&t.State, present, lost)
}

func (c *session) endOnEtcd(t *tap, cause error) {
	c.outlet.RecordEnding(c.outlet.Status(t).Spec, cause)
	c.outlet.Cancel(t)
}

// opened gives t its id. As with etcd, that comes after the permission has been checked.
func (c *session) opened(t *tap, h wire.Header) error {
	w := &t.State
	if w.id == clientv3.AutoWatchID {
		for c.ids.Get(c.nextID) != nil {
			c.nextID++
		}
		w.id = c.nextID
		c.nextID++
	} else if c.ids.Get(w.id) != nil {
		c.drop(t)
		return c.refuse(wire.DuplicateIDReason, h)
	}
	w.phase, w.resume = live, cmp.Or(w.resume, h.Revision)
	c.ids.Set(w.id, t)
	c.progress.live++
	c.progress.told = max(c.progress.told, h.Revision)
	c.widenQuestion()
	r := response(h, w.id)
	r.Created = true
	return c.sendResponse(r)
}

func (c *session) refuse(reason string, h wire.Header) error {
	r := response(h, wire.NoID)
	r.Created, r.Canceled, r.CancelReason = true, true, reason
	return c.sendResponse(r)
}

func (c *session) drop(t *tap) {
	c.outlet.Cancel(t)
	c.tab.countWatch(-1, t.State.keys)
	t.State.phase = gone
}

// cancel does not answer for an id that is unknown, and neither does etcd.
func (c *session) cancel(id int64) error {
	t := c.ids.Get(id)
	if t == nil {
		return nil
	}
	c.ids.Delete(id)
	c.progress.leave(&t.State)
	c.drop(t)
	return c.sendCanceled(response(c.header, id))
}

// sendCanceled also sends any progress that was waiting only for the watch which has ended.
func (c *session) sendCanceled(r *pb.WatchResponse) error {
	r.Canceled = true
	if err := c.sendResponse(r); err != nil {
		return err
	}
	return c.finishProgress()
}

func (c *session) finished(t *tap, e *engine.Ending) error {
	w := &t.State
	switch {
	case errors.Is(e.Err, wire.ErrClusterChanged):
		c.forgetHistory()
		if w.phase == due {
			if err := c.opened(t, c.header); err != nil || w.phase != live {
				return err
			}
		}
		return c.sendLost(w, c.header, e.Err)
	case w.phase == due && e.Reason != "":
		c.drop(t)
		return c.refuse(e.Reason, e.Header.At(e.RefusedAt))
	case w.phase == due && status.Code(e.Err) == codes.ResourceExhausted: // its request is too large for etcd
		c.drop(t)
		return c.refuse(e.Err.Error(), c.header)
	case w.phase == live && e.CompactRevision != 0:
		return c.sendCompacted(w, e.Header, e.CompactRevision, e.Reason)
	default:
		// etcd's client would take any other cancellation for its own, and close the channel with no error.
		return c.interrupt(w, streamError(e))
	}
}

// sendLost ends a watch whose history the cluster has lost. Only on a compaction do etcd's users read their
// keys again. Some go on from the revision that it names instead, and the two histories may differ
// anywhere, so it names the first.
func (c *session) sendLost(w *watch, h wire.Header, cause error) error {
	return c.sendCompacted(w, h, 1, cause.Error())
}

func (c *session) sendCompacted(w *watch, h wire.Header, revision int64, reason string) error {
	c.progress.leave(w)
	w.phase = compacted
	r := response(h, w.id)
	r.CompactRevision, r.CancelReason = revision, reason
	return c.sendCanceled(r)
}

// interrupt ends the stream with err, on account of w. It returns err unless the client will resume its watches.
func (c *session) interrupt(w *watch, err error) error {
	if status.Code(err) != codes.Unavailable || errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader) {
		return err
	}
	if w.phase == live {
		c.progress.leave(w)
		w.phase = interrupted
	}
	c.leave(err)
	return c.finishProgress()
}

// streamError returns what to end a client's stream with, because one of its watches has ended.
func streamError(e *engine.Ending) error {
	etcdErr, fromEtcd := errors.AsType[rpctypes.EtcdError](e.Err)
	_, isStatus := status.FromError(e.Err)
	switch {
	case e.Err == nil || e.Reason != "":
		// etcd would not resume the watch, which mostly means that the token has lapsed. A client that
		// reconnects logs in again, and if it is refused then, it hears so for the right watch.
		return status.Error(codes.Unavailable, "watchstream: reconnect to resume the watches: "+e.Reason)
	case errors.Is(e.Err, delivery.ErrClosed) || wire.Code(e.Err) == codes.Canceled:
		return errReconnect
	case fromEtcd:
		return status.Error(etcdErr.Code(), etcdErr.Error())
	case isStatus:
		return e.Err
	default:
		return status.Error(codes.FailedPrecondition, e.Err.Error())
	}
}

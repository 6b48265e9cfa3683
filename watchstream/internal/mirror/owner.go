package mirror

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

var (
	errWatchClosed = errors.New("the watch was closed")
	errDiverged    = errors.New("an event does not follow from the local copy")
	errOvertaken   = errors.New("progress overtook an event")
	errUntrusted   = errors.New("progress came from a member that is not known to keep it behind events")
	errNotOpened   = errors.New("the watch has not opened within " + openPatience.String())
)

const (
	// openPatience is how long a watch may take to open before Status counts it as failing.
	openPatience = 10 * time.Second
	// settledWatch is how long a watch must stay open for Status to count it as
	// working. A refusal comes sooner.
	settledWatch = time.Second
	// healthyWatch is how long a watch must last to reset the backoff.
	healthyWatch = 5 * time.Second
)

// owner is the one goroutine that changes the copy: it lists, watches and publishes.
type owner struct {
	*Mirror
	retry   backoff.Backoff
	streams streamNames

	// keys is the tree that the owner edits. Snapshots get copies of it. Except
	// while a revision is being applied, it equals applied, the latest snapshot.
	keys    *tree
	applied *Snapshot
	// lastEvent is the revision of the latest event or list. A progress
	// notification raises applied's revision, but not this.
	lastEvent int64
	// watchFailed is set from the failure of one watch until another has settled.
	watchFailed bool
}

func newOwner(m *Mirror) *owner {
	return &owner{
		Mirror:  m,
		retry:   backoff.Backoff{First: 50 * time.Millisecond, Limit: 5 * time.Second},
		streams: streamNames{shared: m.config.StreamName},
	}
}

// run lists and watches, over and over, and returns why it had to stop.
func (o *owner) run(ctx context.Context) error {
	for ; ctx.Err() == nil; o.retry.Sleep(ctx) {
		err := o.relist(ctx)
		if err == nil {
			err = o.follow(o.applied.epoch)
		} else if o.applied == nil && refused(err) {
			return fmt.Errorf("listing %q: %w", o.remote.prefix, err)
		}
		if ctx.Err() == nil {
			o.monitor.logRetry(zap.WarnLevel, "listing again", zap.Error(err))
		}
	}
	return context.Cause(ctx)
}

// relist begins an epoch. Nothing is published until the list is complete.
func (o *owner) relist(ctx context.Context) error {
	listed, header, err := o.list(ctx)
	if ctx.Err() == nil {
		o.monitor.record(listing, err)
	}
	if err != nil {
		return err
	}
	var changes []Change
	if o.applied == nil {
		o.keys = listed
	} else {
		// Editing the old tree keeps what is unchanged shared with old snapshots.
		changes = diff(o.keys, listed)
		replay(o.keys, changes)
	}
	o.commit(newEpoch(ctx, o.remote, header, o.streams.next()), header.GetRevision(), changes, true)
	return nil
}

func (o *owner) list(ctx context.Context) (*tree, *pb.ResponseHeader, error) {
	given := o.config.FirstList
	if given == nil {
		return o.remote.list(ctx)
	}
	o.config.FirstList = nil
	keys := newTree()
	for _, kv := range given.Kvs {
		keys.Load(newKeyValue(kv))
	}
	return keys, given.Header, nil
}

func (o *owner) commit(e *epoch, revision int64, changes []Change, isDiff bool) {
	next := &Snapshot{keys: o.keys.Copy(), revision: revision, epoch: e}
	if o.config.Decoder != nil {
		fresh := slices.Values(changes)
		if o.applied == nil {
			fresh = next.asChanges(Added)
		}
		next.decoded = o.config.Decoder.Apply(fresh, o.monitor.log)
	}
	o.applied, o.lastEvent = next, revision
	o.store.publish(Update{Changes: changes, Snapshot: o.applied, Diff: isDiff})
}

// follow watches until the epoch ends, and returns the reason. A watch that
// merely failed is resumed, so that subscribers skip nothing.
func (o *owner) follow(e *epoch) error {
	for w := e.watch.Load(); ; {
		began := time.Now()
		err := o.consume(w)
		w.end(err)
		if !e.ended() {
			// One broken watch is routine. Two in a row mean that events are not arriving.
			// A lost leader is recorded at once, because the reads that follow only time out,
			// and so could not name the cause.
			if o.watchFailed || errors.Is(err, rpctypes.ErrNoLeader) {
				o.monitor.record(watching, err)
			}
			o.watchFailed = true
		}
		if time.Since(began) > healthyWatch {
			o.retry.Reset()
		}
		if needsList(err) {
			e.end(err)
		}
		if e.ended() {
			return context.Cause(e.ctx)
		}
		o.monitor.logRetry(zap.InfoLevel, "watching again", zap.Int64("revision", o.applied.revision), zap.Error(err))
		o.retry.Sleep(e.ctx)

		// A new watch would not notice that the cluster has been rolled back or
		// replaced since the old one, so a read checks for that first.
		seen := o.store.current() // What readers have seen can be ahead of applied.
		if _, err := o.remote.present(e.ctx, seen); err != nil {
			e.end(err)
		}
		if e.ended() {
			return context.Cause(e.ctx)
		}
		w = newWatch(e.ctx, o.remote, o.streams.next())
		e.watch.Store(w)
	}
}

func needsList(err error) bool {
	return errors.Is(err, rpctypes.ErrCompacted) || errors.Is(err, wire.ErrClusterChanged) ||
		errors.Is(err, errDiverged) || errors.Is(err, errOvertaken) ||
		status.Code(err) == codes.ResourceExhausted // A response that is too large would only come again.
}

// open opens w, and records a failure if that takes long. A Watcher retries
// without a word for as long as streams fail, which they can while reads succeed.
func (o *owner) open(w *watch) clientv3.WatchChan {
	var timing sync.WaitGroup
	defer timing.Wait()
	opening, opened := context.WithCancel(w.ctx)
	defer opened()
	timing.Go(func() {
		if backoff.Sleep(opening, openPatience); opening.Err() == nil {
			o.monitor.record(watching, errNotOpened)
		}
	})
	return w.open(o.remote, o.applied.revision+1)
}

// consume applies one watch's responses, and returns why it ended.
func (o *owner) consume(w *watch) error {
	responses := o.open(w)
	settled := time.After(settledWatch)
	for {
		select {
		case <-settled:
			o.watchFailed = false
			o.monitor.record(watching, nil)
		case resp, ok := <-responses:
			if w.ctx.Err() != nil {
				return context.Cause(w.ctx)
			}
			if !ok {
				return errWatchClosed
			}
			if err := o.apply(w, &resp); err != nil {
				return err
			}
		case <-w.ctx.Done():
			return context.Cause(w.ctx)
		}
	}
}

func (o *owner) apply(w *watch, resp *clientv3.WatchResponse) error {
	if err := resp.Err(); err != nil {
		return err
	}
	o.monitor.heard()
	// grpc-proxy leaves the id out of some headers.
	if id := resp.Header.GetClusterId(); id != 0 && id != o.applied.epoch.clusterID {
		return wire.ErrClusterChanged
	}
	w.progress.heardFrom(resp.Header.GetMemberId())
	if resp.IsProgressNotify() {
		return o.applyProgress(w.progress, resp.Header.GetMemberId(), resp.Header.GetRevision())
	}
	// Each event's own revision is used, because during a catch-up the header's
	// is higher. A Watcher never splits a revision across responses.
	for events := resp.Events; len(events) > 0; {
		n := 1
		for n < len(events) && events[n].Kv.ModRevision == events[0].Kv.ModRevision {
			n++
		}
		if err := o.applyRevision(events[:n]); err != nil {
			return err
		}
		events = events[n:]
	}
	return nil
}

func (o *owner) applyProgress(p *progress, member uint64, revision int64) error {
	switch {
	case p.trusts(member):
		p.answered.Store(true)
		if revision > o.applied.revision {
			o.applied = o.applied.at(revision)
			o.store.publish(Update{Snapshot: o.applied})
		}
	case p.requested.Load():
		// etcd's Watcher has moved to this member unseen. It would now resume from the
		// notice, and so skip any event that the notice has overtaken.
		return errUntrusted
	}
	return nil
}

func (o *owner) applyRevision(events []*clientv3.Event) error {
	revision := events[0].Kv.ModRevision
	if revision <= o.lastEvent {
		return nil // replayed after a reconnect
	}
	if revision <= o.applied.revision {
		o.remote.overtaken.Store(true)
		return errOvertaken
	}
	changes := make([]Change, len(events))
	for i, event := range events {
		var ok bool
		if changes[i], ok = o.applyEvent(event); !ok {
			o.keys = o.rebuild()
			return fmt.Errorf("%w: key %q, revision %d", errDiverged, event.Kv.Key, revision)
		}
	}
	o.commit(o.applied.epoch, revision, changes, false)
	return nil
}

// applyEvent reports false for an event that proves an earlier one was missed.
func (o *owner) applyEvent(event *clientv3.Event) (Change, bool) {
	kv := newKeyValue(event.Kv)
	if event.Type == clientv3.EventTypeDelete {
		last, existed := o.keys.Delete(kv)
		if !existed {
			return Change{}, false
		}
		return Change{Type: Deleted, KV: *last}, true
	}
	prev, existed := o.keys.Set(kv)
	if !existed {
		return Change{Type: Added, KV: *kv}, event.IsCreate()
	}
	// kine does not count versions.
	follows := prev.CreateRevision == kv.CreateRevision && (kv.Version == prev.Version+1 || !o.applied.epoch.isEtcd)
	return Change{Type: Updated, KV: *kv, Prev: *prev}, follows
}

// rebuild returns a private tree equal to applied, to undo half a revision.
func (o *owner) rebuild() *tree {
	keys := newTree()
	o.applied.keys.Scan(func(kv *KeyValue) bool {
		keys.Load(kv)
		return true
	})
	return keys
}

package delivery

import (
	"bytes"
	"errors"
	"sync"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/batch"
	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

func setHeader(r *clientv3.WatchResponse, from wire.Header) {
	h := clientcompat.NewHeader(r)
	h.ClusterId, h.MemberId, h.RaftTerm, h.Revision = from.ClusterID, from.MemberID, from.RaftTerm, from.Revision
}

// response returns a watch's own copy of b.Events[from:to].
func response(b *batch.Batch, from, to int) (r clientv3.WatchResponse) {
	h := b.Header
	if to > from {
		r.Events, h.Revision = copyEvents(b.Events[from:to], !b.NoPrevKV), b.Events[to-1].Kv.ModRevision
	}
	setHeader(&r, h)
	return r
}

// ownEvent is one watch's copy of an event's structs, in a single allocation. Each event gets its own, so that a
// caller who keeps one key does not keep the whole response alive.
type ownEvent struct {
	event clientv3.Event
	kv    mvccpb.KeyValue
	// only backs the Events slice of a response that has no other event.
	only [1]*clientv3.Event
}

// copyEvents returns events that share no memory with the originals. Other watches have those
// too, and so does a server in this process.
func copyEvents(events []*mvccpb.Event, prevKV bool) []*clientv3.Event {
	if len(events) == 1 {
		own := copyEvent(events[0], prevKV)
		own.only[0] = &own.event
		return own.only[:]
	}
	copies := make([]*clientv3.Event, len(events))
	for i, ev := range events {
		copies[i] = &copyEvent(ev, prevKV).event
	}
	return copies
}

func copyEvent(ev *mvccpb.Event, prevKV bool) *ownEvent {
	own := new(ownEvent)
	own.event.Type, own.event.Kv = ev.Type, &own.kv
	copyKeyValue(&own.kv, ev.Kv)
	if prevKV && ev.PrevKv != nil {
		own.event.PrevKv = new(mvccpb.KeyValue)
		copyKeyValue(own.event.PrevKv, ev.PrevKv)
	}
	return own
}

// maxJoinedValue is the size up to which a value is in one allocation with its key. A larger one gets
// its own, so that a caller who keeps only the key does not keep much else alive.
const maxJoinedValue = 512

func copyKeyValue(to, from *mvccpb.KeyValue) {
	to.CreateRevision, to.ModRevision, to.Version, to.Lease = from.CreateRevision, from.ModRevision, from.Version, from.Lease
	if len(from.Value) == 0 || len(from.Value) > maxJoinedValue {
		to.Key, to.Value = bytes.Clone(from.Key), bytes.Clone(from.Value)
		return
	}
	both := make([]byte, len(from.Key)+len(from.Value))
	n := copy(both, from.Key)
	copy(both[n:], from.Value)
	// The key has no spare capacity, or an append to it would overwrite the value.
	to.Key, to.Value = both[:n:n], both[n:]
}

// failures caches the response for the latest error. Such a response is slow to make, and all the
// watches of a failed stream end with the same error.
type failures struct {
	err      error
	template func() clientv3.WatchResponse
}

// response returns a function, to be called without the mutex, that makes a watch's
// last response.
func (f *failures) response(e engine.Ending) func() clientv3.WatchResponse {
	template := func() clientv3.WatchResponse {
		return clientv3.WatchResponse{Canceled: true, CompactRevision: e.CompactRevision}
	}
	if e.Err != nil {
		if !errors.Is(e.Err, f.err) || !errors.Is(f.err, e.Err) {
			f.err = e.Err
			f.template = sync.OnceValue(func() clientv3.WatchResponse { return clientcompat.Failure(e.Err) })
		}
		template = f.template
	}
	return func() clientv3.WatchResponse {
		r := template()
		setHeader(&r, e.Header)
		clientcompat.SetCancelReason(&r, e.Reason)
		return r
	}
}

package mirror

import (
	"context"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const probeTimeout = time.Second

// probe returns the id and the capabilities of whichever member the client opens a stream to. The id
// is zero if nothing was learned.
//
// It opens a watch that every release refuses: older ones for its empty range, and newer ones for its
// revision. That has its own stream, because etcd's Watcher passes a refusal on to the other watches of
// a stream. The Watcher also drops the refusal's header, so a watch before it and one after it show
// which member the stream is on.
func (r *remote) probe(ctx context.Context) (member uint64, _ wire.Capabilities) {
	// The end of ctx must not cancel a watch half open: see openGrace.
	ctx, cancel := context.WithTimeout(onStream(context.WithoutCancel(ctx), uniqueStream()), probeTimeout)
	defer cancel()
	key := r.start + "?" // never "\x00", which as an end means no bound
	streamMember := func() uint64 {
		created := <-r.watcher.Watch(ctx, key, clientv3.WithCreatedNotify())
		return created.Header.GetMemberId()
	}

	member = streamMember()
	if member == 0 {
		return 0, wire.Capabilities{}
	}
	answer := <-r.watcher.Watch(ctx, key, clientv3.WithRange(key), clientv3.WithRev(-1))
	if streamMember() != member {
		return 0, wire.Capabilities{}
	}
	if refusal := answer.Err(); refusal != nil && answer.CompactRevision == 0 {
		return member, wire.CapabilitiesOfEtcd(refusal.Error())
	}
	return member, wire.Capabilities{}
}

package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/metadata"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// inquiry is one search for proof.
type inquiry struct {
	conn      *connection
	witnesses []witness
	baseline  baseline
	// thorough is set to try more than the revision.
	thorough bool
	// present is the header of the latest quorum read. A stream of another cluster finds that out by itself.
	present *pb.ResponseHeader
}

// confirm wants a proof more than once, because some releases of etcd can serve one stale read.
func confirm(prove func() error) (err error) {
	for range wire.Witnesses {
		if err = prove(); !errors.Is(err, wire.ErrClusterChanged) {
			break
		}
	}
	return err
}

// maxReaders is how many streams' keys are tried before the quorum read is given up.
const maxReaders = 3

// prove returns an error that wraps [wire.ErrClusterChanged] if there is proof.
func (p *inquiry) prove(ctx context.Context) error {
	var reader witness
	var read *pb.ResponseHeader
	var err error
	for _, reader = range p.witnesses[:min(maxReaders, len(p.witnesses))] {
		if read, err = reader.read(ctx, p.conn); err == nil || passing(err) {
			break
		}
	}
	if err != nil {
		return err
	}
	p.present = read
	ours := slices.DeleteFunc(slices.Clone(p.witnesses), func(w witness) bool { return w.ClusterID != read.GetClusterId() })
	switch {
	case len(ours) == 0:
		return nil
	case read.GetRevision() < ours[0].Revision:
		return fmt.Errorf("%w: it was at revision %d and is now at %d", wire.ErrClusterChanged, ours[0].Revision, read.GetRevision())
	case !p.thorough:
		return nil
	}
	if err := p.proveByIndex(ctx, reader, read); errors.Is(err, wire.ErrClusterChanged) || passing(err) {
		return err
	}
	latest := slices.MaxFunc(ours, func(a, b witness) int { return cmp.Compare(a.LastEvent.Revision, b.LastEvent.Revision) })
	return p.proveByEvent(ctx, latest)
}

// proveByIndex reads the index after the revision, which can only raise the result.
func (p *inquiry) proveByIndex(ctx context.Context, reader witness, read *pb.ResponseHeader) error {
	if p.baseline.clusterID != read.GetClusterId() {
		return nil
	}
	status, err := reader.status(ctx, p.conn)
	if err != nil || !sameMember(status.GetHeader(), read) {
		return err
	}
	return p.baseline.contradiction(status, read.GetRevision())
}

// contradiction returns the proof, if there is one, in the status of a member that had caught up and
// reached revision before it gave its index.
func (b baseline) contradiction(status *pb.StatusResponse, revision int64) error {
	if status.GetHeader().GetClusterId() == b.clusterID && indexOf(status)-revision < b.surplus {
		return fmt.Errorf("%w: its raft log has started again", wire.ErrClusterChanged)
	}
	return nil
}

// indexOf looks at two, since a member that has restarted gives no committed index until it gets an entry.
func indexOf(status *pb.StatusResponse) int64 {
	return int64(max(status.GetRaftIndex(), status.GetRaftAppliedIndex()))
}

func (p *inquiry) proveByEvent(ctx context.Context, w witness) error {
	event := w.LastEvent
	if event.Revision == 0 {
		return nil
	}
	_, ctx = w.credentials(ctx)
	request := &pb.RangeRequest{Key: []byte(event.Key), RangeEnd: []byte(wire.OnlyKey(event.Key)), Revision: event.Revision}
	resp, err := call[pb.RangeResponse](ctx, p.conn, rangeMethod, request)
	if err == nil && !event.Matches(resp.GetKvs()) {
		return fmt.Errorf("%w: it no longer has the event of revision %d", wire.ErrClusterChanged, event.Revision)
	}
	return err
}

// credentials returns a key that w may read, and ctx with any token that w's caller gave.
func (w witness) credentials(ctx context.Context) (string, context.Context) {
	key, token := w.stream.Readable()
	md, _ := metadata.FromOutgoingContext(ctx)
	return cmp.Or(key, anyKey), metadata.NewOutgoingContext(ctx, metadata.Join(md, token))
}

// bringsToken reports whether w's caller gave a token, which only that caller can renew.
func (w witness) bringsToken() bool {
	_, token := w.stream.Readable()
	return len(token) > 0
}

func (w witness) read(ctx context.Context, c *connection) (*pb.ResponseHeader, error) {
	key, ctx := w.credentials(ctx)
	header, err := quorumRead(ctx, c, key)
	if err != nil && !passing(err) {
		w.stream.Unreadable()
	}
	return header, err
}

func (w witness) status(ctx context.Context, c *connection) (*pb.StatusResponse, error) {
	_, ctx = w.credentials(ctx)
	return call[pb.StatusResponse](ctx, c, statusMethod, &pb.StatusRequest{})
}

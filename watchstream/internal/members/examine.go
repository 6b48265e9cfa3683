package members

import (
	"context"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// examineTicks is how long an endpoint has to answer a probe and a read.
	examineTicks = 3
	// scoutAttempts is how often a stream is opened where that involves the balancer.
	scoutAttempts = 4
)

// examine opens a stream to endpoint, or on the shared WatchClient if there is no client.
func (r *Router) examine(ctx, streamCtx context.Context, endpoint string, c Complaint) finding {
	limited, cancel := context.WithTimeout(ctx, examineTicks*c.Tick)
	defer cancel()

	wc := r.shared
	var conn *grpc.ClientConn
	if r.client != nil {
		var err error
		if conn, err = r.dial(limited, endpoint); err != nil {
			return finding{}
		}
		wc = pb.NewWatchClient(conn)
	}
	s, err := r.scout(limited, streamCtx, wc, c.Tick)
	if err != nil {
		if conn != nil {
			_ = conn.Close()
		}
		return finding{}
	}
	s.link.conn = conn

	h := s.answer.GetHeader()
	f := finding{link: s.link, same: h.GetMemberId() == c.Status.MemberID}
	if h.GetMemberId() == 0 { // proxies differ only in their address
		f.same = f.same && s.link.Peer() == c.Peer
	}
	f.healthy = r.healthy(limited, conn, h, c)
	if f.same && c.Symptom == health.Silent {
		f.clogged = r.clogs(ctx, streamCtx, wc, c)
	}
	return f
}

// healthy reports whether the member whose probe had the header h is a working part
// of the stream's cluster.
func (r *Router) healthy(ctx context.Context, conn *grpc.ClientConn, h *pb.ResponseHeader, c Complaint) bool {
	if id := h.GetClusterId(); id != 0 && c.Status.ClusterID != 0 && id != c.Status.ClusterID {
		return false
	}
	caughtUp := h.GetMemberId() == 0 || h.GetRevision() >= c.Target
	if conn == nil {
		return caughtUp
	}
	for {
		if reading, err := r.read(ctx, conn, c.Status.ReadableKey); err == nil {
			return reading.Revision > 0 || caughtUp
		}
		if !sleep(ctx, c.Tick) { // an election may be under way
			return false
		}
	}
}

// scouted is a stream that has answered a probe, and has nothing else on it.
type scouted struct {
	link   *Link
	answer *pb.WatchResponse
}

func (r *Router) scout(ctx, streamCtx context.Context, wc pb.WatchClient, tick time.Duration) (scouted, error) {
	attempts := 1
	// Even on a connection of its own, a stream logs in over the client's.
	if r.client == nil || r.client.Username != "" {
		attempts = scoutAttempts
	}
	return hedge(ctx, attempts, tick/2, func(ctx context.Context, _ int) (scouted, error) {
		linkCtx, cancel := context.WithCancel(streamCtx)
		detach := context.AfterFunc(ctx, cancel)
		defer detach()
		link, err := r.open(linkCtx, cancel, wc)
		if err != nil {
			return scouted{}, err
		}
		_ = link.Stream.Send(wire.Probe(0).Proto()) // Recv has the reason for a failure
		answer, err := link.Stream.Recv()
		if err == nil && !detach() {
			err = ctx.Err()
		}
		if err != nil {
			link.Close()
			return scouted{}, err
		}
		return scouted{link, answer}, nil
	}, func(s scouted) { s.link.Close() })
}

// clogs tells a slow link from a dead connection. gRPC shows nothing of a message
// before its last byte, so one huge response is as silent as a connection that a
// NAT has forgotten. But if a new stream to the same member asks for the same events
// and falls silent too, the silence is the link's speed, and moving would not help.
func (r *Router) clogs(ctx, streamCtx context.Context, wc pb.WatchClient, c Complaint) bool {
	ctx, stop := context.WithTimeout(ctx, c.ReplayLimit)
	defer stop()
	s, err := r.scout(ctx, streamCtx, wc, c.Tick)
	if err != nil {
		return false
	}
	var sender sync.WaitGroup
	defer sender.Wait()
	defer stop()
	context.AfterFunc(ctx, s.link.Close)

	allCreated := make(chan struct{})
	sender.Go(func() {
		for _, create := range c.Replay {
			if s.link.Stream.Send(create.Proto()) != nil {
				return
			}
		}
		select {
		case <-allCreated:
		case <-ctx.Done():
		}
		if sleep(ctx, c.Tick) { // for the server to find the events and start sending
			_ = s.link.Stream.Send(wire.Probe(0).Proto())
		}
	})
	if awaitCreated(s.link, len(c.Replay)) {
		close(allCreated)
		if awaitCreated(s.link, 1) {
			return false
		}
	}
	return ctx.Err() != nil
}

// awaitCreated reads until n creates are answered, and reports false if the stream ends first.
func awaitCreated(link *Link, n int) bool {
	for n > 0 {
		resp, err := link.Stream.Recv()
		if err != nil {
			return false
		}
		if resp.GetCreated() {
			n--
		}
	}
	return true
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

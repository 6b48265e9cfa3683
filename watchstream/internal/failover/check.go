package failover

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// CheckKey is the metadata that marks failover's own requests, so that an interceptor can tell them apart.
const CheckKey = "watchstream-check"

// anyKey is what a quorum check reads. A refusal is as good as an answer, because etcd waits for the
// quorum before it looks at the token.
const anyKey = "watchstream-check"

// oneAttempt returns the options of a request that etcd's client neither repeats nor logs.
func oneAttempt() []grpc.CallOption {
	return slices.Concat(clientcompat.NoRetry(), []grpc.CallOption{grpc.WaitForReady(false), grpc.MaxCallRecvMsgSize(math.MaxInt32)})
}

// checkContext returns a context for requests of our own on c, which ends with c or the monitor.
func (m *monitor) checkContext(c *connection) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(c.ctx)
	stop := context.AfterFunc(m.ctx, cancel)
	return metadata.AppendToOutgoingContext(ctx, CheckKey, "1"), func() {
		stop()
		cancel()
	}
}

func (m *monitor) check(c *connection, kind health.Kind) health.Answer {
	ctx, cancel := m.checkContext(c)
	defer cancel()
	ctx = clientv3.WithRequireLeader(ctx)
	began := time.Now()
	var header *pb.ResponseHeader
	var err error
	switch {
	case kind == health.Quorum:
		// After a restore, etcd holds a request with an older token. The next may have a newer one.
		ctx, cancel := context.WithTimeout(ctx, 5*m.timeout)
		defer cancel()
		header, err = quorumRead(ctx, c, anyKey)
	case c.prober.unfit:
		// etcd looks for its leader before it serves any call, and this one reads no token.
		_, err = healthpb.NewHealthClient(c).Check(ctx, &healthpb.HealthCheckRequest{}, oneAttempt()...)
	default:
		header, err = m.probe(c)
	}

	answer := health.Answer{
		ClusterID: header.GetClusterId(), MemberID: header.GetMemberId(), Term: header.GetRaftTerm(), Took: time.Since(began),
	}
	if kind == health.Probe && !c.prober.unfit {
		answer.Revision = header.GetRevision()
	}
	switch {
	case errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader):
		answer.Refusal = health.Leaderless
	case err != nil && wire.FromLearner(err):
		answer.Refusal = health.Learner
	default:
		answer.Failed = passing(err)
	}
	return answer
}

// passing reports whether the same request may succeed a moment later.
func passing(err error) bool {
	code := wire.Code(err)
	return code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.Canceled ||
		errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}

// quorumRead gives a range in place of a key, so that no proxy answers from a cache.
func quorumRead(ctx context.Context, c *connection, key string) (*pb.ResponseHeader, error) {
	request := &pb.RangeRequest{Key: []byte(key), RangeEnd: []byte(wire.OnlyKey(key)), CountOnly: true}
	resp, err := call[pb.RangeResponse](ctx, c, rangeMethod, request)
	return resp.GetHeader(), err
}

// call makes one attempt at a unary call. etcd's generated clients would do, but before 3.7 they take
// only a *grpc.ClientConn.
func call[Response, Request any](ctx context.Context, c *connection, method string, request *Request) (*Response, error) {
	response := new(Response)
	if err := c.Invoke(ctx, method, request, response, oneAttempt()...); err != nil {
		return nil, err
	}
	return response, nil
}

// prober is a watch stream without watches. A create that must be refused is the cheapest request that
// etcd answers with its revision, and the only one for which it reads no token. Only the connection's
// probe in flight uses these fields.
type prober struct {
	// stream is nil before the first probe.
	stream *probeStream
	// unfit is set if the server would log every probe, or has no such stream.
	unfit bool
}

type probeStream struct {
	grpc.ClientStream
	close context.CancelFunc
	// answers is closed, after err is set, when the stream ends.
	answers chan *pb.WatchResponse
	err     atomic.Pointer[error]
}

// probe has no time limit. A member that stays silent has one request waiting, and its answer shows
// the recovery at once.
func (m *monitor) probe(c *connection) (*pb.ResponseHeader, error) {
	p := &c.prober
	if p.stream == nil || p.stream.err.Load() != nil {
		var err error
		if p.stream, err = m.openProbeStream(c); err != nil {
			return nil, err
		}
	}
	_ = p.stream.SendMsg(wire.Probe(0).Proto()) // the receiver has the reason for a failure
	answer, ok := <-p.stream.answers
	if !ok {
		err := *p.stream.err.Load()
		p.unfit = !passing(err) && !wire.FromLearner(err)
		return nil, err
	}
	if !wire.CapabilitiesOf(answer).QuietProbes {
		p.unfit = true
		p.stream.close()
	}
	return answer.GetHeader(), nil
}

// openProbeStream requires a leader, so etcd ends the stream by itself some seconds after it loses one.
func (m *monitor) openProbeStream(c *connection) (*probeStream, error) {
	ctx, cancel := m.checkContext(c)
	stream, err := c.NewStream(clientv3.WithRequireLeader(ctx), bothWays, watchMethod, oneAttempt()...)
	if err != nil {
		cancel()
		return nil, err
	}
	if far, ok := peer.FromContext(stream.Context()); ok {
		c.peer.Store(far)
	}
	s := &probeStream{ClientStream: stream, close: cancel, answers: make(chan *pb.WatchResponse, 1)}
	m.goroutines.Go(func() {
		defer cancel()
		defer close(s.answers)
		for first := true; ; first = false {
			answer := new(pb.WatchResponse)
			if err := stream.RecvMsg(answer); err != nil {
				s.err.Store(&err)
				if !first && ctx.Err() == nil {
					m.tell(func(h *health.Health) { h.Doubt(c.ID) })
				}
				return
			}
			if first && m.watchesDefragmentation && answer.GetHeader().GetMemberId() != 0 {
				m.goroutines.Go(func() { m.watchDefragmentation(ctx, c) })
			}
			select {
			case s.answers <- answer:
			default: // nobody asked for it
			}
		}
	})
	return s, nil
}

// watchDefragmentation passes on what a member with StopGRPCServiceOnDefrag announces, until ctx ends.
func (m *monitor) watchDefragmentation(ctx context.Context, c *connection) {
	defer m.tell(func(h *health.Health) { h.Defragmenting(c.ID, false) })
	stream, err := healthpb.NewHealthClient(c).Watch(ctx, &healthpb.HealthCheckRequest{}, oneAttempt()...)
	for err == nil {
		var resp *healthpb.HealthCheckResponse
		resp, err = stream.Recv()
		m.tell(func(h *health.Health) {
			h.Defragmenting(c.ID, resp.GetStatus() == healthpb.HealthCheckResponse_NOT_SERVING)
		})
	}
}

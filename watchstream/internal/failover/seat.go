package failover

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/peer"

	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/route"
)

// learnerAttempts is how many refusals by a learner, for each endpoint, make a stream give up. It
// applies when there are no checks to show whether a voting member exists.
const learnerAttempts = 8

// seat is a [route.Seat].
type seat struct {
	client  *Client
	monitor *monitor
	stream  route.Stream
	attempt health.Attempt // guarded by monitor.mu

	// Only the monitor's goroutine uses these.
	record  health.Stream
	advised route.Advice
}

func (m *monitor) seat(c *Client, stream route.Stream) *seat {
	s := &seat{client: c, monitor: m, stream: stream}
	m.locked(func() { m.seats[s] = struct{}{} })
	return s
}

func (m *monitor) allSeats() []*seat {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Keys(m.seats))
}

// Leave implements [route.Seat].
func (s *seat) Leave() {
	s.monitor.locked(func() { delete(s.monitor.seats, s) })
	s.client.leave()
}

func (s *seat) refresh() *health.Stream {
	s.record.Status, s.record.Attempt = s.stream.Status(), s.latestAttempt()
	return &s.record
}

func (s *seat) latestAttempt() health.Attempt {
	s.monitor.mu.Lock()
	defer s.monitor.mu.Unlock()
	return s.attempt
}

func (s *seat) passAdvice() {
	advice := s.record.Advice
	if advice != s.advised && advice.Attempt > 0 {
		s.advised = advice
		s.stream.Advise(advice)
	}
}

// Turn implements [route.Seat].
func (s *seat) Turn(length time.Duration) time.Duration {
	m, now := s.monitor, time.Now()
	m.mu.Lock()
	defer m.mu.Unlock()
	wait := max(0, m.nextTurn.Sub(now))
	m.nextTurn = now.Add(wait + length)
	return wait
}

// OnlyLearners implements [route.Seat].
func (s *seat) OnlyLearners(refusals int) bool {
	n := 0
	if s.client.etcd != nil {
		n = len(s.client.etcd.Endpoints())
	}
	if s.monitor.pool.Load() == nil {
		return n == 1 || refusals >= learnerAttempts*max(1, n)
	}
	return n == 1 || s.monitor.view.Load().OnlyLearners
}

// Open implements [route.Seat].
func (s *seat) Open(ctx context.Context, o route.Opening) (route.Link, error) {
	m, previous := s.monitor, s.latestAttempt()
	attempt := health.Attempt{Number: o.Attempt, Revision: s.stream.Status().History.Revision}
	m.locked(func() { s.attempt = attempt })
	c, err := s.choose(ctx, o)
	if err != nil {
		return route.Link{}, err
	}
	var stream pb.Watch_WatchClient
	if c == nil {
		stream, err = s.openOnFallback(ctx)
	} else {
		m.locked(func() { s.attempt.Member = c.ID })
		// A stream that opened and got no answer may have been held for its token.
		stream, err = s.openOn(ctx, c, o.FreshToken || (previous.Open && previous.Member == c.ID))
	}
	if err != nil {
		return route.Link{}, err
	}
	if stream == nil {
		return route.Link{}, errors.New("watchstream: the WatchClient returned neither a stream nor an error")
	}
	m.locked(func() { s.attempt.Open = true })
	link := route.Link{Watch_WatchClient: stream}
	if s.client.etcd != nil {
		link.Addr = addrOf(ctx, stream)
	}
	return link, nil
}

// choose waits for a connection to open a stream on. It returns nil if the stream is to use the fallback.
func (s *seat) choose(ctx context.Context, o route.Opening) (*connection, error) {
	m := s.monitor
	if other, ok := o.ApartFrom.(*seat); ok {
		v := m.view.Load()
		if c := v.conn(v.Standby[other.latestAttempt().Member]); c != nil {
			return c, nil
		}
		return nil, errNoOther
	}
	if s.client.etcd == nil || m.timeout == 0 {
		return nil, nil
	}
	for began := time.Now(); !s.client.clientClosed(); {
		v := m.view.Load()
		if c := v.conn(v.Home); c != nil {
			return c, nil
		}
		if m.introductionOver.Load() && m.pool.Load() == nil {
			break
		}
		// The client's own connection may work where no new one can be made, as after its certificate has expired.
		if time.Since(began) >= m.timeout && s.client.etcd.ActiveConnection().GetState() == connectivity.Ready && !m.anyConnection() {
			break
		}
		select {
		case <-v.outdated:
		case <-m.ctx.Done(): // the client is closed, and the fallback has the error for that
			return nil, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return nil, nil
}

func (s *seat) openOn(ctx context.Context, c *connection, doubtToken bool) (pb.Watch_WatchClient, error) {
	stream, err := s.newStream(ctx, c, doubtToken)
	if err != nil && ctx.Err() == nil && c.ctx.Err() != nil {
		err = errGone // rather than the error of a connection that we have closed, which would end the watches
	}
	if err != nil {
		return nil, err
	}
	s.awaitAudit(ctx, c)
	// gRPC may have reconnected to open the stream, and that connection has had no audit.
	if c.ctx.Err() != nil {
		return nil, errGone
	}
	return watchClient{stream}, nil
}

func (s *seat) openOnFallback(ctx context.Context) (pb.Watch_WatchClient, error) {
	stream, err := s.client.fallback.Watch(ctx, s.client.streamOptions...)
	if p := s.monitor.pool.Load(); err == nil && p != nil && s.monitor.timeout > 0 {
		s.awaitAudit(ctx, p.outsider(ctx, s.client.etcd.ActiveConnection()))
	}
	return stream, err
}

func (s *seat) awaitAudit(ctx context.Context, c *connection) {
	a, hasHistory := &s.monitor.auditor, s.stream.Status().History.ClusterID != 0
	a.await(ctx, c, hasHistory)
	if !hasHistory {
		a.complete(ctx, c, s)
	}
}

// newStream logs in only if it must. etcd's client would for every stream, and each login costs the
// server a bcrypt, so the clients that leave one member would swamp the next.
func (s *seat) newStream(ctx context.Context, c *connection, doubtToken bool) (grpc.ClientStream, error) {
	opts := append(slices.Clip(s.client.streamOptions), grpc.WaitForReady(false))
	if doubtToken {
		c.hasToken.Store(false)
	}
	select { // streams that open together share one login
	case c.loggingIn <- struct{}{}:
		defer func() { <-c.loggingIn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	// A new connection may lead to a restored cluster, where a request with an older token would hang.
	if c.hasToken.Load() {
		return c.NewStream(ctx, bothWays, watchMethod, opts...)
	}
	stream, err := c.withLogin().NewStream(ctx, bothWays, watchMethod, opts...)
	if err == nil {
		_, up := s.monitor.pool.Load().snapshot()
		for _, other := range up {
			other.hasToken.Store(true)
		}
	}
	return stream, err
}

// addrOf returns the far end of a stream that was opened with ctx, or "". Asking for it also stops gRPC
// from retrying the stream elsewhere.
func addrOf(ctx context.Context, stream grpc.ClientStream) string {
	callers, _ := peer.FromContext(ctx) // a gRPC server's handler has one too
	if p, _ := peer.FromContext(stream.Context()); p != callers && p != nil && p.Addr != nil {
		return p.Addr.String()
	}
	return ""
}

// watchClient is a [pb.Watch_WatchClient].
type watchClient struct{ grpc.ClientStream }

func (w watchClient) Send(r *pb.WatchRequest) error { return w.SendMsg(r) }

func (w watchClient) Recv() (*pb.WatchResponse, error) {
	resp := new(pb.WatchResponse)
	if err := w.RecvMsg(resp); err != nil {
		return nil, err
	}
	return resp, nil
}

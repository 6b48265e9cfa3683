package members

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

var errDropped = status.Error(codes.Unavailable, "watchstream: the connection was given up")

// spares holds the connections that a [borrowed] network dials in addition to its client's own.
type spares struct {
	monitor *monitor
	dialer  *clientcompat.Dialer

	mu     sync.Mutex
	all    []*spare
	lastID int
}

// spare is a connection to one endpoint. It is used until it first breaks.
type spare struct {
	health.Conn
	monitor *monitor
	close   context.CancelFunc
	conn    *clientcompat.Conn // nil until it is up, and set under spares.mu
	dropped atomic.Bool
}

func newSpares(m *monitor, dialer *clientcompat.Dialer) *spares {
	return &spares{monitor: m, dialer: dialer}
}

// find returns nil unless id names a spare that has been up.
func (ss *spares) find(id health.ID) *spare {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if i := slices.IndexFunc(ss.all, func(s *spare) bool { return s.ID == id && s.conn != nil }); i >= 0 {
		return ss.all[i]
	}
	return nil
}

func (ss *spares) closeAll() {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	for _, s := range ss.all {
		s.close()
	}
}

func (ss *spares) follow(plan health.Plan) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	for _, s := range ss.all {
		if _, drop := plan.Drop[s.ID]; drop || (s.conn == nil && !plan.Searching) {
			s.dropped.Store(true)
			s.close()
		}
	}
	dialling := func(s *spare) bool { return s.Endpoint == plan.Dial && s.conn == nil }
	if plan.Dial != "" && !slices.ContainsFunc(ss.all, dialling) {
		ss.lastID++
		ctx, cancel := context.WithCancel(ss.monitor.ctx)
		id := health.ID("spare " + strconv.Itoa(ss.lastID))
		s := &spare{Conn: health.Conn{ID: id, Endpoint: plan.Dial}, monitor: ss.monitor, close: cancel}
		ss.all = append(ss.all, s)
		ss.monitor.goroutines.Go(func() { ss.keep(ctx, s) })
	}
}

// keep dials s, tells health when it is up and when it breaks, and closes it when ctx ends.
func (ss *spares) keep(ctx context.Context, s *spare) {
	defer s.close()
	defer ss.locked(func() { ss.all = slices.DeleteFunc(ss.all, func(other *spare) bool { return other == s }) })
	conn, err := ss.dialer.Dial(ctx, s.Endpoint)
	if err != nil {
		return
	}
	defer conn.Close() //nolint:errcheck // it fails only when called twice

	conn.Connect()
	for state := conn.GetState(); state != connectivity.Ready; state = conn.GetState() {
		if state == connectivity.TransientFailure || !conn.WaitForStateChange(ctx, state) {
			return
		}
	}
	ss.locked(func() { s.conn = conn })
	ss.monitor.connected(s.Conn)
	conn.WaitForStateChange(ctx, connectivity.Ready)
	ss.monitor.lost(s.ID)
	<-ctx.Done() // a connection that is being drained still serves its streams
}

func (ss *spares) locked(f func()) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	f()
}

func (s *spare) open(ctx context.Context, o opening) (Link, error) {
	stream, loggedIn, err := s.conn.Watch(ctx, o.login, append(slices.Clip(o.options), grpc.WaitForReady(false)))
	if err != nil {
		return Link{}, s.explain(err)
	}
	if loggedIn {
		s.monitor.loggedIn()
	}
	link := Link{Watch_WatchClient: spareStream{stream, s}, Member: s.ID}
	if p := peerOf(ctx, stream); p != nil {
		link.Addr = connTo(p).Addr
	}
	return link, nil
}

// explain turns the Canceled of a spare that we closed into a retryable error. Otherwise it would
// look as if the client had been closed.
func (s *spare) explain(err error) error {
	if s.dropped.Load() && wire.Code(err) == codes.Canceled {
		return errDropped
	}
	return err
}

type spareStream struct {
	pb.Watch_WatchClient
	spare *spare
}

func (s spareStream) Recv() (*pb.WatchResponse, error) {
	resp, err := s.Watch_WatchClient.Recv()
	return resp, s.spare.explain(err)
}

package serve

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/core"
	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// turn is how many requests, and then how many notices, the sender deals with in a row.
const turn = 64

type (
	tap    = delivery.Tap[watch]
	notice = delivery.Notice[watch]
)

// session is one client's stream. Its receiver waits for nothing but Recv: it has each new
// watch started, and queues the request. Its sender alone calls Send, and owns the protocol's state.
type session struct {
	server *Server
	stream pb.Watch_WatchServer
	client *delivery.Client
	// upstream has the metadata for requests to etcd, and group is the same for streams that share watches.
	group          string
	upstream       context.Context
	requiresLeader bool
	outlet         *delivery.Outlet[watch]
	tab            tab
	// These have room for one, so that giving them never blocks.
	// bell says that there is work, and asked that the client has sent a request.
	bell, asked chan struct{}
	failure     chan error
	// over is closed when the handler returns, and received when the receiver has.
	over, received chan struct{}

	mu       sync.Mutex
	requests collection.FIFO[request]

	// The rest is the sender's.
	ids    collection.Table[int64, *tap]
	nextID int64
	// header is the latest from etcd, with the highest revision.
	header   wire.Header
	progress progress
	// gathered is how long the last wait for more events was, or 0 if none came.
	gathered time.Duration
	// readableKey is a key that etcd has let the client watch, or "" before the first.
	readableKey string
	// checked is the revision up to which new watches need no check: see [session.checkStart].
	checked int64
	// leaderDue outlasts the sender's other work, which must not put the look for a leader off.
	leaderDue <-chan time.Time
	// leaving is the error that the stream is about to end with, or nil. progressDeadline is set with it.
	leaving          error
	progressDeadline <-chan time.Time
}

// request awaits its response. They are answered in order, as by etcd.
type request struct {
	// id is the watch to cancel, and tap the one to create.
	id  int64
	tap *tap
	// refusal is why a create has no tap.
	refusal refusal
	kind    wire.Kind
}

func newSession(s *Server, stream pb.Watch_WatchServer) *session {
	c := &session{
		server: s, stream: stream, client: describeClient(stream.Context()), tab: tab{quota: &s.quota},
		bell: make(chan struct{}, 1), asked: make(chan struct{}, 1), failure: make(chan error, 1), over: make(chan struct{}), received: make(chan struct{}),
	}
	c.upstream = upstreamContext(stream.Context())
	c.group = core.GroupKey(c.upstream)
	md, _ := metadata.FromOutgoingContext(c.upstream)
	c.requiresLeader = md[rpctypes.MetadataRequireLeaderKey] != nil
	c.outlet = core.NewOutlet[watch](c.upstream, s.watcher, c.client, c.ring)
	s.quota.streams.Add(1)
	return c
}

func (c *session) ring() { signal(c.bell) }

func signal(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// fail ends the stream with err, unless it is ending already.
func (c *session) fail(err error) {
	select {
	case c.failure <- err:
	default:
	}
}

func (c *session) receive() {
	defer close(c.received)
	for {
		req, err := c.stream.Recv()
		if err == nil {
			err = c.accept(req)
		}
		if errors.Is(err, io.EOF) { // the client has no more to ask, and its watches go on
			return
		} else if err != nil {
			c.fail(err)
			return
		}
	}
}

// accept ignores a request of a kind that it does not know, as etcd does.
func (c *session) accept(req *pb.WatchRequest) error {
	switch {
	case req.GetCreateRequest() != nil:
		return c.acceptCreate(req.GetCreateRequest())
	case req.GetCancelRequest() != nil:
		return c.enqueue(request{kind: wire.Cancel, id: req.GetCancelRequest().WatchId})
	case req.GetProgressRequest() != nil:
		return c.enqueue(request{kind: wire.Progress})
	default:
		return nil
	}
}

func (c *session) acceptCreate(req *pb.WatchCreateRequest) error {
	keys := len(req.Key) + len(req.RangeEnd)
	if refusal := c.tab.takeWatch(keys); refusal != noRefusal {
		spec := wire.Spec{Key: string(req.Key), End: string(req.RangeEnd)}
		c.outlet.RecordEnding(spec, status.Error(codes.ResourceExhausted, c.server.quota.explain(refusal)))
		return c.enqueue(request{kind: wire.Create, refusal: refusal})
	}
	t := &tap{State: watch{id: req.WatchId, resume: req.StartRevision, keys: keys, fragment: req.Fragment, progressNotify: req.ProgressNotify}}
	if err := c.enqueue(request{kind: wire.Create, tap: t}); err != nil {
		return err
	}
	// Fragments are made here, so that watches with and without them can share.
	spec := wire.Spec{
		Key: string(req.Key), End: string(req.RangeEnd), PrevKV: req.PrevKv, ProgressNotify: req.ProgressNotify,
		FilterPut:    slices.Contains(req.Filters, pb.WatchCreateRequest_NOPUT),
		FilterDelete: slices.Contains(req.Filters, pb.WatchCreateRequest_NODELETE),
	}
	o := opening{Outlet: c.outlet, Tap: t, Revision: req.StartRevision}
	if c.server.history.mayBePast(req.StartRevision) {
		c.server.catchUps.open(twinKey{c.group, spec}, o)
	} else {
		delivery.Open(spec, o)
	}
	return nil
}

func (c *session) enqueue(r request) error {
	if err := c.tab.takeRequest(); err != nil {
		return err
	}
	signal(c.asked)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.requests.Push(r); r.tap == nil { // or else its first notice will
		c.ring()
	}
	return nil
}

// nextRequest takes the oldest request, unless that is a create which etcd has yet to answer.
func (c *session) nextRequest() (r request, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.requests.Len() == 0 || c.leaving != nil {
		return r, false
	}
	if t := c.requests.Front().tap; t != nil && len(t.State.held) == 0 {
		return r, false
	}
	c.tab.countRequest(-1)
	return c.requests.Pop(), true
}

func (c *session) send() {
	defer c.tidyUp()
	c.fail(c.sendUntilOver())
}

// sendUntilOver returns the error to end the stream with, or nil if it has ended.
func (c *session) sendUntilOver() error {
	notices := make([]notice, 0, 2) // it grows, up to a turn, only for a client that is busy
	for {
		if c.server.closed() {
			c.leave(errReconnect)
		}
		busy, err := c.answerRequests()
		if err == nil {
			notices, err = c.sendNotices(notices)
		}
		switch {
		case err != nil:
			return err
		case c.leaving != nil && c.progress.timer == nil:
			return c.finishLeaving()
		case busy || len(notices) == cap(notices):
			c.ring()
		case len(notices) > 0:
			c.gather(notices[len(notices)-1])
		}
		clear(notices)
		if len(notices) == cap(notices) && cap(notices) < turn {
			notices = make([]notice, 0, 2*cap(notices))
		}
		select {
		case <-c.bell:
		case <-c.progress.alarm():
			c.askProgress()
		case <-c.progressDeadline:
			return c.finishLeaving()
		case <-c.leaderAlarm():
			c.leaderDue = nil
			if c.tab.queued.Load() == 0 && c.server.leaderless() {
				return rpctypes.ErrGRPCNoLeader
			}
		case <-c.over:
			return nil
		}
	}
}

// sendNotices deals with as many notices as buf has room for, and returns them.
func (c *session) sendNotices(buf []notice) (notices []notice, err error) {
	notices = c.outlet.Take(buf[:0])
	defer c.outlet.Release(notices)
	for i := 0; i < len(notices) && err == nil; i++ {
		err = c.take(notices[i])
	}
	return notices, err
}

func (c *session) sendResponse(r *pb.WatchResponse) error {
	c.client.BeginSend()
	defer c.client.EndSend(r.Header.Revision)
	return c.stream.Send(r)
}

// tidyUp gives back all that the stream has.
func (c *session) tidyUp() {
	c.outlet.Close()
	<-c.received
	for left := make([]notice, 0, turn); ; {
		if left = c.outlet.Take(left[:0]); len(left) == 0 {
			break
		}
		c.outlet.Release(left)
	}
	for c.requests.Len() > 0 {
		if t := c.requests.Pop().tap; t != nil {
			c.outlet.Release(t.State.held)
		}
	}
	c.tab.settle()
}

package members

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
)

// ForClient returns a client over the connection and the endpoints of cli.
func ForClient(cli *clientv3.Client, opts []grpc.CallOption, timing Timing) *Client {
	var dialer *clientcompat.Dialer
	if timing.StallTimeout > 0 { // without checks nothing is dialled, and NewDialer can race with auto-sync
		dialer = clientcompat.NewDialer(cli)
	}
	return &Client{
		key: monitorKey{conn: cli.ActiveConnection(), Timing: timing}, reach: health.Streams, streamOptions: opts,
		newNetwork: func(m *monitor) network {
			return &borrowed{client: cli, conn: cli.ActiveConnection(), monitor: m, spares: newSpares(m, dialer)}
		},
	}
}

// borrowed is the network of a client that was built elsewhere. Its balancer sends each call to the
// next member in turn, dead or not. So to reach a given member, a check starts calls until the
// balancer picks that member, and sends only that call. A stream cannot do the same, because each
// try would cost a login, so it moves to a spare connection.
type borrowed struct {
	client  *clientv3.Client
	conn    *grpc.ClientConn
	monitor *monitor
	spares  *spares
}

func (b *borrowed) endpoints() []string { return b.client.Endpoints() }

func (b *borrowed) follow(plan health.Plan) {
	if b.conn.GetState() == connectivity.Shutdown {
		b.spares.closeAll() // the client is closed, and this ends the streams on spares too
		return
	}
	b.spares.follow(plan)
	if plan.Explore {
		b.monitor.goroutines.Go(b.explore)
	}
}

func (b *borrowed) open(ctx context.Context, o opening) (Link, error) {
	if s := b.spares.find(o.home); s != nil {
		return s.open(ctx, o)
	}
	stream, err := pb.NewWatchClient(b.conn).Watch(ctx, o.options...)
	if err != nil {
		return Link{}, err
	}
	if b.client.Password != "" {
		b.monitor.loggedIn()
	}
	link := Link{Watch_WatchClient: stream}
	if p := peerOf(ctx, stream); p != nil {
		c := connTo(p)
		b.monitor.connected(c)
		link.Member, link.Addr = c.ID, c.Addr
	}
	return link, nil
}

// peerOf returns the far end of a stream that was opened with ctx, or nil.
func peerOf(ctx context.Context, stream grpc.ClientStream) *peer.Peer {
	callers, _ := peer.FromContext(ctx) // a gRPC server's handler has one too
	if p, _ := peer.FromContext(stream.Context()); p != callers {
		return p
	}
	return nil
}

func connTo(p *peer.Peer) health.Conn {
	return health.Conn{ID: health.ID(fmt.Sprint(p.LocalAddr, ">", p.Addr)), Addr: fmt.Sprint(p.Addr)}
}

func (b *borrowed) ask(checks []check) {
	byKind := make(map[health.Kind][]check)
	for _, c := range checks {
		switch s := b.spares.find(c.Member); {
		case s != nil:
			b.monitor.goroutines.Go(func() { c.answer(c.send(b.monitor.ctx, s.conn.ClientConn)) })
		case c.tenant != nil: // it has a key of its own
			b.monitor.goroutines.Go(func() { b.goRound([]check{c}) })
		default:
			byKind[c.Kind] = append(byKind[c.Kind], c)
		}
	}
	for _, alike := range byKind {
		b.monitor.goroutines.Go(func() { b.goRound(alike) })
	}
}

// goRound sends checks that differ only in their member. It starts one call right after another,
// and the balancer picks each member in turn. So with a check for every member, usually no call is
// wasted.
func (b *borrowed) goRound(checks []check) {
	like := slices.MaxFunc(checks, func(a, b check) int { return cmp.Compare(a.Limit, b.Limit) })
	unsent := health.Answer{Outcome: health.Missed}
	for turns := 2*len(b.endpoints()) + 1; turns > 0 && len(checks) > 0; turns-- {
		offered := b.takeTurn(like, func(c health.Conn) func(health.Answer) {
			i := slices.IndexFunc(checks, func(ck check) bool { return ck.Member == c.ID })
			if i < 0 {
				return b.ifNew(c)
			}
			answer := checks[i].answer
			checks = slices.Delete(checks, i, i+1)
			return answer
		})
		if !offered {
			if b.conn.GetState() == connectivity.Ready { // an interceptor is in the way
				unsent.Outcome = health.Refused
			}
			break
		}
	}
	for _, c := range checks {
		c.answer(unsent)
	}
}

// explore takes a turn for each endpoint, to learn which connections there are.
func (b *borrowed) explore() {
	for range b.endpoints() {
		if !b.takeTurn(explorer, func(c health.Conn) func(health.Answer) {
			b.monitor.connected(c)
			return ignore
		}) {
			return
		}
	}
}

func ignore(health.Answer) {}

func (b *borrowed) ifNew(c health.Conn) func(health.Answer) {
	if b.monitor.connected(c) {
		return ignore
	}
	return nil
}

// takeTurn starts a call like c, and returns once the balancer has picked its connection. It passes
// that connection to claim, which returns the function that is to get the answer, or nil to stop
// the call from being sent. offered is false if the call failed before it got a connection.
func (b *borrowed) takeTurn(c check, claim func(health.Conn) func(health.Answer)) (offered bool) {
	t := &turn{claim: claim, placed: make(chan struct{})}
	b.monitor.goroutines.Go(func() {
		a := c.send(b.monitor.ctx, b.conn, grpc.PerRPCCredentials(t))
		t.once.Do(func() { close(t.placed) })
		if t.answer != nil {
			t.answer(a)
		}
	})
	<-t.placed
	return t.id != ""
}

var errNotThisMember = status.Error(codes.Canceled, "watchstream: the check is for another member, and was not sent")

// turn lets us see a call's connection and stop the call. It poses as the call's credentials,
// because gRPC asks for those after it has chosen the connection and before it sends anything.
type turn struct {
	claim  func(health.Conn) func(health.Answer)
	once   sync.Once
	placed chan struct{}
	// Set before placed is closed.
	id     health.ID
	answer func(health.Answer)
}

func (*turn) RequireTransportSecurity() bool { return false }

func (t *turn) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	p, ok := peer.FromContext(ctx)
	if !ok {
		return nil, nil
	}
	c := connTo(p)
	t.once.Do(func() {
		t.id, t.answer = c.ID, t.claim(c)
		close(t.placed)
	})
	if t.answer == nil || t.id != c.ID { // the second is a retry that went elsewhere
		return nil, errNotThisMember
	}
	return nil, nil
}

package failover

import (
	"context"
	"io"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// maxRenewers is how many streams one keep-alive call may use.
	maxRenewers = 16
	// maxUnanswered is how many requests a caller may have unanswered or unread before sending blocks.
	maxUnanswered = 1 << 16
	// wantedFor is how long after a request its holder is taken to want the lease still. etcd's client
	// asks again in half of this.
	wantedFor = time.Second
)

var errRenewalLost = status.Error(codes.Unavailable, "watchstream: a stream was lost with a lease renewal in flight")

// keepAlive is a LeaseKeepAlive call that spreads its renewals over as many streams as it takes.
//
// One stream is not enough when a follower is far from its leader, or holds a renewal for a leader that
// has died. The call's own stream is the first. Its end is the end of the call. The failure of any other
// ends the call only if a request could otherwise never be answered.
type keepAlive struct {
	calls *calls
	ctx   context.Context
	end   context.CancelFunc
	codec codec
	opts  []grpc.CallOption
	open  opener
	// waits is set if the caller waits for each answer, as KeepAliveOnce does with its deadline.
	waits bool

	mu       sync.Mutex
	renewers []*renewer
	// unanswered has one renewal for each lease, and unsent those of them that wait for a stream.
	unanswered map[int64]*renewal
	unsent     collection.FIFO[*renewal]
	// owed counts the requests whose answers the caller has yet to read, and answers has those that have come.
	owed    int
	answers collection.FIFO[*pb.LeaseKeepAliveResponse]
	header  metadata.MD
	trailer metadata.MD
	// staleToken is set if the next stream is to log in. Others use the token that the client has.
	staleToken bool
	// closed is set by CloseSend. err is set once the call has ended.
	closed bool
	err    error
	// timer is nil unless a review is scheduled.
	timer *time.Timer
	// changed is closed and replaced whenever a blocked method may be able to go on.
	changed chan struct{}
}

// renewal is what is owed for one lease.
type renewal struct {
	id int64
	// requests counts how often the caller has asked. Each gets the same answer.
	requests int
	// asked is when it last did.
	asked time.Time
	// on is the stream of its latest attempt, or nil while it waits for one. sent is when that began.
	on   *renewer
	sent time.Time
	// charged is set if a second attempt at it took from the budget.
	charged bool
}

func (c *calls) keepAlive(ctx context.Context, opts []grpc.CallOption, open opener) (grpc.ClientStream, error) {
	k := &keepAlive{calls: c, codec: codecOf(opts), opts: opts, open: open, unanswered: make(map[int64]*renewal), changed: make(chan struct{})}
	k.ctx, k.end = context.WithCancel(ctx)
	_, k.waits = ctx.Deadline()
	r := k.newRenewer()
	stream, err := open(r.ctx, opts)
	if err != nil {
		k.end()
		return nil, err
	}
	k.renewers = []*renewer{r}
	go r.run(stream)
	return k, nil
}

func (k *keepAlive) Context() context.Context { return k.ctx }

func (k *keepAlive) SendMsg(m any) error {
	request := new(pb.LeaseKeepAliveRequest)
	if err := k.codec.convert(m, request); err != nil {
		return err
	}
	k.lockWhen(func() bool { return k.owed < maxUnanswered })
	defer k.mu.Unlock()
	if k.err != nil {
		return io.EOF // as gRPC has it: RecvMsg gives the reason
	}
	r := k.unanswered[request.ID]
	if r == nil {
		r = &renewal{id: request.ID}
		k.unanswered[r.id] = r
		k.unsent.Push(r)
	}
	r.requests++
	r.asked = time.Now()
	k.owed++
	// etcd's client asks twice a second until it has an answer. Repeating a renewal only then means that
	// no lease is renewed after its holder has let go of it.
	k.repeatIfHeld(r)
	k.dispatch()
	return nil
}

func (k *keepAlive) CloseSend() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.closed = true
	k.wake()
	return nil
}

func (k *keepAlive) RecvMsg(m any) error {
	k.lockWhen(func() bool { return k.answers.Len() > 0 || (k.closed && k.owed == 0) })
	defer k.mu.Unlock()
	if k.answers.Len() == 0 {
		k.finish(io.EOF)
		return k.err
	}
	if k.owed--; k.owed == maxUnanswered-1 {
		k.wake()
	}
	return k.codec.convert(k.answers.Pop(), m)
}

func (k *keepAlive) Header() (metadata.MD, error) {
	k.lockWhen(func() bool { return k.header != nil || (k.closed && k.owed == 0) })
	defer k.mu.Unlock()
	return k.header, nil
}

func (k *keepAlive) Trailer() metadata.MD {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.trailer
}

// lockWhen takes mu once ready holds or the call has ended.
func (k *keepAlive) lockWhen(ready func() bool) {
	for k.mu.Lock(); !ready() && k.err == nil; k.mu.Lock() {
		changed := k.changed
		k.mu.Unlock()
		<-changed
	}
}

func (k *keepAlive) wake() {
	close(k.changed)
	k.changed = make(chan struct{})
}

func (k *keepAlive) finish(err error) {
	if k.err != nil {
		return
	}
	if k.err = err; k.timer != nil {
		k.timer.Stop()
	}
	k.end()
	k.wake()
}

// held reports whether r's stream has stopped answering, or is on a member that is outdone.
func (k *keepAlive) held(r *renewer) bool {
	m := k.calls.monitor
	if c := r.placement.conn.Load(); c != nil && m.view.Load().leaves(c) {
		return true
	}
	return len(r.inFlight) > 0 && time.Since(r.progressed) >= m.timeout*3/8+2*r.roundTrip
}

// repeatIfHeld has r sent again if its stream is held. A stream's renewals are charged as one attempt.
func (k *keepAlive) repeatIfHeld(r *renewal) {
	if r.on == nil || !k.held(r.on) {
		return
	}
	if !r.on.repeated {
		if !k.calls.budget.take() {
			return
		}
		r.on.repeated, r.charged = true, true
	}
	k.requeue(r)
}

func (k *keepAlive) requeue(r *renewal) {
	r.on = nil
	k.unsent.Push(r)
}

// awaits reports whether r has yet to be answered on any stream.
func (k *keepAlive) awaits(r *renewal) bool { return k.unanswered[r.id] == r }

// dispatch gives unsent renewals to the streams that have room. If all are held, it opens another.
func (k *keepAlive) dispatch() {
	if k.unsent.Len() > 0 && !slices.ContainsFunc(k.renewers, func(r *renewer) bool { return !k.held(r) }) {
		k.addRenewer()
	}
	for _, to := range k.renewers {
		for k.unsent.Len() > 0 && len(to.inFlight) < to.window && !k.held(to) {
			if r := k.unsent.Pop(); k.awaits(r) {
				k.keepUsingOwn(r, to)
				to.send(r)
			}
		}
	}
	if k.timer == nil && len(k.unanswered) > 0 {
		k.timer = time.AfterFunc(k.calls.monitor.timeout/8, k.review)
	}
}

// keepUsingOwn sends r on the call's own stream too, if that is held. Its member may be the only one that
// accepts the token, and only its refusal makes the caller log in again. It is closed once another answers.
func (k *keepAlive) keepUsingOwn(r *renewal, to *renewer) {
	if own := k.renewers[0]; own != to && k.held(own) && len(own.inFlight) < own.window {
		own.send(r)
	}
}

// review runs a few times a second while a renewal is unanswered.
func (k *keepAlive) review() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.timer = nil; k.err != nil {
		return
	}
	m := k.calls.monitor
	for _, r := range k.renewers {
		if c := r.placement.conn.Load(); c != nil && len(r.inFlight) > 0 && time.Since(r.progressed) >= k.calls.overdueAfter() {
			m.doubt(c)
		}
	}
	if k.waits {
		for _, r := range k.unanswered {
			k.repeatIfHeld(r)
		}
	}
	if k.unsent.Len() >= minWindow && len(k.renewers) < maxRenewers {
		k.addRenewer()
	}
	k.dispatch()
}

// addRenewer makes room, if need be, by closing the oldest stream but the call's own.
func (k *keepAlive) addRenewer() {
	if len(k.renewers) == maxRenewers {
		k.remove(k.renewers[1])
	}
	r := k.newRenewer()
	k.renewers = append(k.renewers, r)
	open := k.open
	if k.staleToken {
		k.staleToken = false
		open = func(ctx context.Context, opts []grpc.CallOption) (grpc.ClientStream, error) {
			return k.calls.newStream(ctx, true, bothWays, keepAliveMethod, opts)
		}
	}
	go func() {
		stream, err := open(r.ctx, new(outputs).divert(k.opts))
		if err != nil {
			k.failed(r, err, nil)
			return
		}
		r.run(stream)
	}()
}

// remove closes r. A renewal that was in flight there alone is sent again if it is still wanted. If that
// is in doubt the call ends, as it would with the stock client, so that a caller who waits asks again.
func (k *keepAlive) remove(r *renewer) {
	k.renewers = slices.DeleteFunc(k.renewers, func(other *renewer) bool { return other == r })
	r.close()
	for _, w := range r.inFlight {
		carries := func(other *renewer) bool { return slices.Contains(other.inFlight, w) }
		switch {
		case !k.awaits(w) || w.on == nil || slices.ContainsFunc(k.renewers, carries):
		case k.waits || time.Since(w.asked) < wantedFor:
			k.requeue(w)
		default:
			k.finish(errRenewalLost)
		}
	}
}

// failed takes the error that has ended r.
func (k *keepAlive) failed(r *renewer, err error, trailer metadata.MD) {
	k.mu.Lock()
	defer k.mu.Unlock()
	switch {
	case k.ctx.Err() != nil:
		k.finish(status.FromContextError(k.ctx.Err()).Err())
	case r == k.renewers[0]:
		k.trailer = trailer
		k.finish(err)
	default:
		k.staleToken = k.staleToken || wire.StaleToken(rpctypes.Error(err))
		k.remove(r)
	}
}

// answered takes a response that has come on from.
func (k *keepAlive) answered(from *renewer, resp *pb.LeaseKeepAliveResponse, header metadata.MD) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.header == nil {
		k.header = header
	}
	// A late answer says nothing of a later renewal of the same lease, so it is matched by its attempt.
	if r := from.settle(resp.ID); r != nil && k.awaits(r) {
		delete(k.unanswered, r.id)
		for range r.requests {
			k.answers.Push(resp)
		}
		if r.charged && r.on == from {
			k.calls.budget.refund()
		}
		k.wake()
	}
	// A stream that works takes the place of those that are held and that no renewal waits for.
	if slices.Contains(k.renewers, from) && !k.held(from) {
		for _, r := range slices.Clone(k.renewers) {
			if r != from && k.held(r) && !slices.ContainsFunc(r.inFlight, k.awaits) {
				k.remove(r)
			}
		}
	}
	k.dispatch()
}

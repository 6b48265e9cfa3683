package members

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/balancer"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/collection"
	"github.com/watchstream/etcdwatch/watchstream/internal/health"
)

// errAbandoned has the code of a broken connection, so etcd's client treats it as one.
var errAbandoned = status.Error(codes.Unavailable, "watchstream: the call was abandoned, because its member is not well")

// nature decides what happens to a call in flight when its member is shunned.
type nature uint8

const (
	// A write, or a call that we do not know, fails only if its member is silent.
	write nature = iota
	// A read is made again elsewhere.
	read
	// A lasting stream is ended, and its owner opens another.
	lasting
	// An exempt call is left alone: a snapshot, which would have to begin again; a defragmentation,
	// which is why its member is silent; and the checks and the Watcher's streams, which health moves itself.
	exempt
)

func natureOf(method string) nature {
	switch method {
	case "/etcdserverpb.KV/Range", "/etcdserverpb.Lease/LeaseTimeToLive", "/etcdserverpb.Lease/LeaseLeases",
		"/etcdserverpb.Cluster/MemberList", "/v3electionpb.Election/Leader", loginMethod:
		return read
	case "/etcdserverpb.Lease/LeaseKeepAlive", "/etcdserverpb.Watch/Watch":
		return lasting
	case "/etcdserverpb.Maintenance/Snapshot", "/etcdserverpb.Maintenance/Defragment":
		return exempt
	default:
		return write
	}
}

func readOnly(txn *pb.TxnRequest) bool {
	writes := func(op *pb.RequestOp) bool { return op.GetRequestRange() == nil }
	return !slices.ContainsFunc(txn.GetSuccess(), writes) && !slices.ContainsFunc(txn.GetFailure(), writes)
}

// wish says which member one of our own calls should go to. It travels on the call's context.
type wish struct {
	member health.ID
	// exact makes the call fail if it cannot go to that member. It is set for a check, and for a
	// stream that skips its login because that member has accepted the token.
	exact bool
	// placed, if set, is told where the stream went.
	placed func(health.Conn)
}

type (
	wishKey struct{}
	callKey struct{}
)

// call is one attempt at a call. The interceptors pass it to the picker on the context.
type call struct {
	network *balanced
	wish    wish
	nature  nature
	abandon context.CancelCauseFunc
	// size is the bytes of the values that a write sends. began is when the attempt started.
	size  int
	began time.Time
}

// place records that c goes to conn, and returns the function to call when c ends.
func (c *call) place(conn *connection) func(balancer.DoneInfo) {
	if c.nature == exempt && c.wish.placed != nil {
		c.wish.placed(conn.Conn)
	}
	if c.nature == exempt || c.network == nil {
		return nil
	}
	conn.calls.add(c)
	return func(balancer.DoneInfo) { conn.calls.remove(c) }
}

// callSet is the calls in flight on a connection.
type callSet struct {
	mu    sync.Mutex
	calls collection.Table[*call, *call]
}

func (s *callSet) add(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls.Set(c, c)
}

func (s *callSet) remove(c *call) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.calls.Delete(c)
}

func (s *callSet) all() []*call {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.calls.Values()
}

// slowestLink is the rate, in bytes a second, at which large writes are given time to arrive.
const slowestLink = 16 << 10

// abandonFor ends the calls that should not wait for a member with this symptom. Writes are ended
// only if the member is silent, since one that answers will finish or fail them itself. With no
// symptom the connection is only being drained, and all its calls may finish.
func (s *callSet) abandonFor(symptom health.Symptom) {
	calls, sending := s.all(), 0
	for _, c := range calls {
		sending += c.size
	}
	for _, c := range calls {
		// Checks queue behind the data being written, so on a slow link a large write can make a
		// member look silent. Give the writes time to arrive.
		lost := symptom == health.Silent && time.Since(c.began) > time.Duration(sending/slowestLink)*time.Second
		if lost || (c.nature != write && symptom != health.None) {
			c.abandon(errAbandoned)
		}
	}
}

// putSize returns the bytes of the values that a request writes.
func putSize(put *pb.PutRequest, txn *pb.TxnRequest) int {
	size := len(put.GetValue())
	for _, op := range slices.Concat(txn.GetSuccess(), txn.GetFailure()) {
		size += putSize(op.GetRequestPut(), op.GetRequestTxn())
	}
	return size
}

func (b *balanced) begin(ctx context.Context, n nature, size int) (context.Context, *call) {
	c := &call{network: b, nature: n, size: size, began: time.Now()}
	c.wish, _ = ctx.Value(wishKey{}).(wish)
	if c.wish.exact || (c.wish.placed != nil && n == lasting) {
		c.nature = exempt
	}
	ctx, c.abandon = context.WithCancelCause(ctx)
	return context.WithValue(ctx, callKey{}, c), c
}

// explain returns errAbandoned in place of the Canceled that abandoning a call causes.
func explain(ctx context.Context, err error) error {
	if status.Code(err) == codes.Canceled && errors.Is(context.Cause(ctx), errAbandoned) {
		return errAbandoned
	}
	return err
}

func (b *balanced) unary(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	n := natureOf(method)
	put, _ := req.(*pb.PutRequest)
	txn, _ := req.(*pb.TxnRequest)
	if txn != nil && readOnly(txn) {
		n = read
	}
	size := putSize(put, txn)
	if raw, ok := req.(interface{ Len() int }); ok && n == write { // a proxy passes requests on as bytes
		size = raw.Len()
	}
	attempt := func() error {
		if cc != b.conn.Load() {
			return invoke(ctx, method, req, reply, cc, opts...)
		}
		for {
			ctx, c := b.begin(ctx, n, size)
			err := explain(ctx, invoke(ctx, method, req, reply, cc, opts...))
			c.abandon(nil)
			if n != read || !errors.Is(err, errAbandoned) {
				return err
			}
		}
	}
	if login, ok := req.(*pb.AuthenticateRequest); ok {
		if token, ok := reply.(*pb.AuthenticateResponse); ok {
			return b.logIn(ctx, login, token, attempt)
		}
	}
	return attempt()
}

func (b *balanced) stream(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	if cc != b.conn.Load() {
		return open(ctx, desc, cc, method, opts...)
	}
	ctx, c := b.begin(ctx, natureOf(method), 0)
	stream, err := open(ctx, desc, cc, method, append(slices.Clip(opts), grpc.OnFinish(func(err error) {
		if errors.Is(explain(ctx, err), errAbandoned) {
			b.logins.spareNext()
		}
		c.abandon(nil)
	}))...)
	if err != nil {
		defer c.abandon(nil)
		return nil, explain(ctx, err)
	}
	return abandonable{stream, ctx}, nil
}

type abandonable struct {
	grpc.ClientStream
	ctx context.Context
}

func (s abandonable) SendMsg(m any) error { return explain(s.ctx, s.ClientStream.SendMsg(m)) }
func (s abandonable) RecvMsg(m any) error { return explain(s.ctx, s.ClientStream.RecvMsg(m)) }

package members

import (
	"context"
	"errors"
	"slices"
	"sync"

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
	// An exempt call is left alone. A write that we gave up on could still be applied later, over
	// newer data, and a lock could be held by a caller who was told that it failed. So every call is
	// exempt unless it is known to be safe to end. The checks and the Watcher's streams are exempt
	// too, because health moves those itself.
	exempt nature = iota
	// A read is made again elsewhere.
	read
	// A lasting stream is ended, and its owner opens another.
	lasting
)

func natureOf(method string) nature {
	switch method {
	case "/etcdserverpb.KV/Range", "/etcdserverpb.Lease/LeaseTimeToLive", "/etcdserverpb.Lease/LeaseLeases",
		"/etcdserverpb.Cluster/MemberList", "/v3electionpb.Election/Leader", loginMethod:
		return read
	case "/etcdserverpb.Lease/LeaseKeepAlive", "/etcdserverpb.Watch/Watch":
		return lasting
	default:
		return exempt
	}
}

// readOnly reports whether txn only reads, in both branches and in all nested transactions.
func readOnly(txn *pb.TxnRequest) bool {
	return !slices.ContainsFunc(txn.GetSuccess(), mayWrite) && !slices.ContainsFunc(txn.GetFailure(), mayWrite)
}

func mayWrite(op *pb.RequestOp) bool {
	if nested := op.GetRequestTxn(); nested != nil {
		return !readOnly(nested)
	}
	return op.GetRequestRange() == nil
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

// callSet is the calls in flight on a connection, other than the exempt ones.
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

func (s *callSet) abandon() {
	for _, c := range s.all() {
		c.abandon(errAbandoned)
	}
}

func (b *balanced) begin(ctx context.Context, n nature) (context.Context, *call) {
	c := &call{network: b, nature: n}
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
	if txn, ok := req.(*pb.TxnRequest); ok && readOnly(txn) {
		n = read
	}
	attempt := func() error {
		if cc != b.conn.Load() {
			return invoke(ctx, method, req, reply, cc, opts...)
		}
		for {
			ctx, c := b.begin(ctx, n)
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
	ctx, c := b.begin(ctx, natureOf(method))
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

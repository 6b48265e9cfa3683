package scenario

import (
	"context"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/stats"
)

const loginMethod = "/etcdserverpb.Auth/Authenticate"

// A meter counts what one client asks of the cluster.
//
// Logins are counted as they are handed to a connection, because an interceptor
// that comes after the meter's may answer one from a cached token.
type meter struct {
	requests  atomic.Int64 // unary calls, logins among them, and messages sent on streams
	logins    atomic.Int64
	loggingIn atomic.Int64 // logins that have begun and not ended
}

func (m *meter) dialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(m.countCall),
		grpc.WithChainStreamInterceptor(m.countMessages),
		grpc.WithStatsHandler(loginCounter{m}),
	}
}

func (m *meter) countCall(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if method != loginMethod {
		m.requests.Add(1)
	}
	return invoke(ctx, method, req, reply, conn, opts...)
}

func (m *meter) countMessages(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, opts...)
	if err != nil {
		return nil, err
	}
	return meteredStream{stream, m}, nil
}

type meteredStream struct {
	grpc.ClientStream
	meter *meter
}

func (s meteredStream) SendMsg(message any) error {
	s.meter.requests.Add(1)
	return s.ClientStream.SendMsg(message)
}

// A loginCounter is the stats.Handler of a meter.
type loginCounter struct{ meter *meter }

// isLogin is the key of a context value that says whether a call is a login.
type isLogin struct{}

func (loginCounter) TagRPC(ctx context.Context, info *stats.RPCTagInfo) context.Context {
	return context.WithValue(ctx, isLogin{}, info.FullMethodName == loginMethod)
}

func (c loginCounter) HandleRPC(ctx context.Context, event stats.RPCStats) {
	if login, _ := ctx.Value(isLogin{}).(bool); !login {
		return
	}
	switch event.(type) {
	case *stats.Begin:
		c.meter.loggingIn.Add(1)
	case *stats.OutPayload:
		c.meter.logins.Add(1)
		c.meter.requests.Add(1)
	case *stats.End:
		c.meter.loggingIn.Add(-1)
	}
}

func (loginCounter) TagConn(ctx context.Context, _ *stats.ConnTagInfo) context.Context { return ctx }

func (loginCounter) HandleConn(context.Context, stats.ConnStats) {}

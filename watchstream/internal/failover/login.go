package failover

import (
	"context"
	"errors"

	"google.golang.org/grpc"
)

// newStream opens a stream on the client's connection, and has it skip the login unless login is set.
func (c *calls) newStream(ctx context.Context, login bool, desc *grpc.StreamDesc, method string, opts []grpc.CallOption) (grpc.ClientStream, error) {
	if streamer := c.afterLogin.Load(); streamer != nil && !login {
		return (*streamer)(ctx, desc, c.conn.Load(), method, opts...)
	}
	return c.conn.Load().NewStream(ctx, desc, method, opts...)
}

// rehearsal is the opening of a stream that sends nothing. It finds afterLogin, since etcd's client has
// no option to skip a login.
type rehearsal struct{ loggedIn bool }

type rehearsalKey struct{}

var errRehearsal = errors.New("watchstream: the stream was not meant to open")

// noteLogin is the first unary interceptor after etcd's. A client with a password logs in on its own
// connection before clientv3.New returns. The rehearsal comes first, as it leaves the client with no token.
func (c *calls) noteLogin(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if r, ok := ctx.Value(rehearsalKey{}).(*rehearsal); ok {
		r.loggedIn = true
		return nil
	}
	if method == loginMethod && c.conn.CompareAndSwap(nil, cc) {
		_, _ = cc.NewStream(context.WithValue(ctx, rehearsalKey{}, new(rehearsal)), bothWays, watchMethod)
	}
	return invoke(ctx, method, req, reply, cc, opts...)
}

// noteStreamer is the first stream interceptor after etcd's.
func (c *calls) noteStreamer(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, streamer grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	r, ok := ctx.Value(rehearsalKey{}).(*rehearsal)
	if !ok {
		return streamer(ctx, desc, cc, method, opts...)
	}
	if r.loggedIn {
		c.afterLogin.Store(&streamer)
	}
	return nil, errRehearsal
}

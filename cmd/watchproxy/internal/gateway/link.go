package gateway

import (
	"context"
	"math"
	"net"
	"net/http"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// link is the gRPC connection that carries the calls of one HTTP connection. With one each, the
// gRPC server can tell JSON clients apart, and its limits for a connection apply to each of them.
type link struct {
	dial func(context.Context, string) (net.Conn, error)

	once sync.Once
	conn *grpc.ClientConn
	err  error
}

type linkKey struct{}

func linkOf(ctx context.Context) *link { return ctx.Value(linkKey{}).(*link) }

// prepare does not connect: that waits for the first call.
func (l *link) prepare(userAgent string) {
	l.once.Do(func() {
		l.conn, l.err = grpc.NewClient("passthrough:///gateway",
			grpc.WithContextDialer(l.dial), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithUserAgent(userAgent),
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
			grpc.WithReadBufferSize(4<<10), grpc.WithWriteBufferSize(4<<10), // there may be thousands
		)
	})
}

func (l *link) close() {
	l.once.Do(func() { l.err = net.ErrClosed })
	if l.conn != nil {
		_ = l.conn.Close() // it fails only the second time
	}
}

// links gives each of a server's connections a link for as long as it is open.
type links struct {
	relay func(client net.Conn) (net.Conn, error)

	mu     sync.Mutex
	byConn map[net.Conn]*link
}

func (ls *links) open(ctx context.Context, client net.Conn) context.Context {
	l := &link{dial: func(context.Context, string) (net.Conn, error) { return ls.relay(client) }}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.byConn[client] = l
	return context.WithValue(ctx, linkKey{}, l)
}

func (ls *links) follow(client net.Conn, state http.ConnState) {
	if state != http.StateClosed {
		return
	}
	ls.mu.Lock()
	l := ls.byConn[client]
	delete(ls.byConn, client)
	ls.mu.Unlock()
	l.close()
}

// introduce prepares the request's link, which takes the user agent of its first request.
func introduce(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		l := linkOf(r.Context())
		l.prepare(r.UserAgent())
		if l.err != nil {
			http.Error(w, l.err.Error(), http.StatusServiceUnavailable)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// newDispatcher returns the one connection that the generated handlers can be given. It never
// connects, but passes each call to the link of its request.
func newDispatcher() (*grpc.ClientConn, error) {
	unary := func(ctx context.Context, method string, request, reply any, _ *grpc.ClientConn, _ grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		return linkOf(ctx).conn.Invoke(ctx, method, request, reply, opts...)
	}
	stream := func(ctx context.Context, desc *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
		return linkOf(ctx).conn.NewStream(ctx, desc, method, opts...)
	}
	return grpc.NewClient("passthrough:///gateway", grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(unary), grpc.WithStreamInterceptor(stream))
}

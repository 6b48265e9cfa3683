// Package members chooses the endpoint for a stream.
//
// A stream starts on the client's own connection, whose balancer cannot be steered
// and keeps a dead endpoint in rotation. When the stream looks unwell, a survey
// examines every endpoint over a connection of its own, and the stream takes over
// the best of them until that breaks too.
package members

import (
	"context"
	"errors"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/peer"
)

// Router opens the gRPC streams of one Watcher. It is safe for concurrent use.
type Router struct {
	shared pb.WatchClient
	client *clientv3.Client // nil if shared is all there is
	opts   []grpc.CallOption

	mu      sync.Mutex
	dialing map[string]chan struct{} // closed when the endpoint's dial returns
}

// ForClient returns a router over the connection and the endpoints of client.
func ForClient(client *clientv3.Client, opts []grpc.CallOption) *Router {
	return &Router{shared: pb.NewWatchClient(client.ActiveConnection()), client: client, opts: opts}
}

// ForWatchClient returns a router that can only open another stream on wc.
func ForWatchClient(wc pb.WatchClient, opts []grpc.CallOption) *Router {
	return &Router{shared: wc, opts: opts}
}

// Link is an open gRPC stream.
type Link struct {
	Stream pb.Watch_WatchClient

	cancel context.CancelFunc
	conn   *grpc.ClientConn // set if the link has a connection of its own
	isGRPC bool
}

// Close ends the stream. The link may be nil.
func (l *Link) Close() {
	if l == nil {
		return
	}
	l.cancel()
	if l.conn != nil {
		_ = l.conn.Close() // it fails only when called twice
	}
}

// Peer returns the server's address, or "" if that is not known. Call it only
// after the stream has answered.
func (l *Link) Peer() string {
	if l.isGRPC {
		if p, ok := peer.FromContext(l.Stream.Context()); ok {
			return p.Addr.String()
		}
	}
	return ""
}

// Open opens a stream on the client's own connection. It lasts until ctx ends.
func (r *Router) Open(ctx context.Context) (*Link, error) {
	ctx, cancel := context.WithCancel(ctx)
	return r.open(ctx, cancel, r.shared)
}

// open takes a context that the link ends with, and the function that cancels it.
func (r *Router) open(ctx context.Context, cancel context.CancelFunc, wc pb.WatchClient) (*Link, error) {
	stream, err := wc.Watch(ctx, r.opts...)
	if err == nil && stream == nil {
		err = errors.New("watchstream: the WatchClient returned neither a stream nor an error")
	}
	if err != nil {
		cancel()
		return nil, err
	}
	return &Link{Stream: stream, cancel: cancel, isGRPC: r.client != nil}, nil
}

// ClientClosed reports whether the client has been closed, which a link with a
// connection of its own does not notice.
func (r *Router) ClientClosed() bool {
	return r.client != nil && r.client.ActiveConnection().GetState() == connectivity.Shutdown
}

// dial connects to one endpoint with the client's TLS and credentials.
//
// Client.Dial takes no context, and blocks if the client was given grpc.WithBlock.
// So it is left behind when ctx ends, and an endpoint has one dial at a time.
func (r *Router) dial(ctx context.Context, endpoint string) (*grpc.ClientConn, error) {
	for busy := r.claim(endpoint); busy != nil; busy = r.claim(endpoint) {
		select {
		case <-busy:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	type result struct {
		conn *grpc.ClientConn
		err  error
	}
	dialed := make(chan result)
	go func() {
		defer r.release(endpoint)
		conn, err := r.client.Dial(endpoint)
		select {
		case dialed <- result{conn, err}:
		case <-ctx.Done():
			if err == nil {
				_ = conn.Close()
			}
		}
	}()
	select {
	case res := <-dialed:
		return res.conn, res.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// claim returns nil if the caller may now dial endpoint, or else what to wait for.
func (r *Router) claim(endpoint string) <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if busy, ok := r.dialing[endpoint]; ok {
		return busy
	}
	if r.dialing == nil {
		r.dialing = make(map[string]chan struct{})
	}
	r.dialing[endpoint] = make(chan struct{})
	return nil
}

func (r *Router) release(endpoint string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	close(r.dialing[endpoint])
	delete(r.dialing, endpoint)
}

package serve

import (
	"context"
	"errors"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/core"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover"
)

// errReconnect has the code on which etcd's clients open a new stream and resume their watches.
var errReconnect = status.Error(codes.Unavailable, "watchstream: the server is shutting down")

// Server is etcd's Watch service on top of a Watcher. Register it with etcdserverpb.RegisterWatchServer.
//
// The events in its responses are shared between clients, so an interceptor must not edit them.
type Server struct {
	pb.UnimplementedWatchServer
	watcher  *core.Watcher
	router   *failover.Client
	history  history
	quota    quota
	catchUps catchUps
	pacer    pacer

	closing   chan struct{}
	closeOnce sync.Once
}

// NewServer returns a Server whose watches are made through w, and wait within its backlog budget.
// It starts no goroutine.
func NewServer(w *watchstream.Watcher, opts ...Option) (*Server, error) {
	if w == nil {
		return nil, errors.New("serve: the Watcher is nil: pass watchstream.WatcherOf a client from watchstream.NewClient")
	}
	limits, err := newLimits(opts)
	if err != nil {
		return nil, err
	}
	watcher := (*core.Watcher)(w)
	if err := watcher.Broken(); err != nil {
		return nil, err
	}
	limits.keys = watcher.MaxKeys()
	router := watcher.Pool().Router.(*failover.Client)
	return &Server{
		watcher: watcher, router: router, history: history{conn: router.Conn(), turn: make(chan struct{}, 1)},
		quota: quota{limits: limits}, closing: make(chan struct{}),
	}, nil
}

// Watch serves one client's stream.
func (s *Server) Watch(stream pb.Watch_WatchServer) error {
	ctx := stream.Context()
	// Neither goroutine can be waited for, as gRPC ends a Recv or a Send only once this has returned.
	c := newSession(s, stream)
	defer close(c.over)
	go c.receive()
	go c.send()
	closing := s.closing
	var overdue <-chan time.Time
	for {
		select {
		case err := <-c.failure:
			return err
		case <-closing: // the sender ends the stream, unless it is stuck on a client that does not read
			closing, overdue = nil, time.After(leaveTime)
			c.ring()
		case <-overdue:
			return errReconnect
		case <-ctx.Done():
			if errors.Is(ctx.Err(), context.Canceled) {
				return rpctypes.ErrGRPCWatchCanceled
			}
			return status.FromContextError(ctx.Err()).Err()
		}
	}
}

// Close tells every client to reconnect, and any that comes later too. They resume where they
// were, and so lose nothing. A watch that would resume from a compacted revision is first sent
// progress. Call it beside the gRPC server's GracefulStop, which waits for that, for up to three
// seconds. It leaves the Watcher open.
func (s *Server) Close() { s.closeOnce.Do(func() { close(s.closing) }) }

func (s *Server) closed() bool {
	select {
	case <-s.closing:
		return true
	default:
		return false
	}
}

// upstreamContext returns a context with only that metadata of a client which etcd acts on.
// The rest differs from client to client, and would keep them from sharing.
func upstreamContext(client context.Context) context.Context {
	md := metadata.MD{}
	for _, name := range []string{rpctypes.TokenFieldNameGRPC, rpctypes.TokenFieldNameSwagger} {
		if values := metadata.ValueFromIncomingContext(client, name); len(values) > 0 {
			md[name] = values[:1]
			break
		}
	}
	if values := metadata.ValueFromIncomingContext(client, rpctypes.MetadataRequireLeaderKey); len(values) > 0 && values[0] == rpctypes.MetadataHasLeader {
		md[rpctypes.MetadataRequireLeaderKey] = values[:1]
	}
	return metadata.NewOutgoingContext(context.Background(), md)
}

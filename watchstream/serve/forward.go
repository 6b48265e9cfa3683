package serve

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	memberList = "/etcdserverpb.Cluster/MemberList"
	login      = "/etcdserverpb.Auth/Authenticate"
)

// learnerAttempts is how many refusals by a learner, for each other endpoint, make a call give up.
const learnerAttempts = 8

// forOneMember has the calls that act on whichever member gets them, or whose answer is of use only if
// the caller knows which that was. Status is left out, since clients use it to see that a server is there.
var forOneMember = map[string]bool{
	"/etcdserverpb.Maintenance/Defragment": true,
	"/etcdserverpb.Maintenance/Hash":       true,
	"/etcdserverpb.Maintenance/HashKV":     true,
	"/etcdserverpb.Maintenance/MoveLeader": true,
}

// forwarder passes calls on to etcd as bytes.
type forwarder struct {
	conn      *grpc.ClientConn
	endpoints func() []string
	methods   map[string]grpc.MethodInfo
	// options make one attempt and log nothing. Retrying is up to the client, who knows if it is safe.
	options   []grpc.CallOption
	advertise string
	// advertisedFor is how many members had their URLs replaced in the latest member list.
	advertisedFor atomic.Int64
	closing       <-chan struct{}
}

func newForwarder(cli *clientv3.Client, advertise string, closing <-chan struct{}) *forwarder {
	options := slices.Concat(clientcompat.CallOptions(cli), clientcompat.NoRetry(), []grpc.CallOption{grpc.ForceCodecV2(codec{})})
	return &forwarder{
		conn: cli.ActiveConnection(), endpoints: cli.Endpoints, methods: wire.Methods(),
		options: options, advertise: advertise, closing: closing,
	}
}

func (f *forwarder) forward(_ any, client grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(client)
	md, _ := metadata.FromIncomingContext(client.Context())
	// What gRPC sets for each hop is not passed on.
	maps.DeleteFunc(md, func(name string, _ []string) bool {
		return strings.HasPrefix(name, ":") || name == "grpc-accept-encoding"
	})
	ctx := metadata.NewOutgoingContext(client.Context(), md)

	info, known := f.methods[method]
	switch {
	case forOneMember[method] && (len(f.endpoints()) > 1 || f.advertisedFor.Load() > 1):
		return status.Errorf(codes.FailedPrecondition,
			"watchstream: %s acts on one member, and this proxy stands for several: send it straight to the member", info.Name)
	case method == memberList && f.advertise != "":
		return f.unary(ctx, method, client, new(pb.MemberListResponse))
	case known && !info.IsClientStream && !info.IsServerStream:
		return f.unary(ctx, method, client, new(frame))
	case method == "/etcdserverpb.Lease/LeaseKeepAlive":
		return f.relay(ctx, method, client, f.closing) // it would never end, and its client opens another
	default:
		return f.relay(ctx, method, client, nil)
	}
}

// message is a request or a response of a call that is passed on.
type message interface{ Reset() }

// unary saves a goroutine, and keeps the request so that it can go to another member if the first is unfit.
func (f *forwarder) unary(ctx context.Context, method string, client grpc.ServerStream, reply message) error {
	request := new(frame)
	if err := client.RecvMsg(request); err != nil {
		return err
	}
	var header, trailer metadata.MD
	options := append(slices.Clip(f.options), grpc.Header(&header), grpc.Trailer(&trailer))
	err := f.conn.Invoke(ctx, method, request, reply, options...)
	// A learner refuses a call before it acts on it. etcd's client then tries again, but only if it
	// has several endpoints, and the proxy may be its only one.
	for refusals := 1; err != nil && wire.FromLearner(err) && refusals < learnerAttempts*(len(f.endpoints())-1); refusals++ {
		err = f.conn.Invoke(ctx, method, request, reply, options...)
	}
	client.SetTrailer(trailer)
	_ = client.SetHeader(header) // it fails only if the client has gone
	if _, hasDeadline := ctx.Deadline(); method == login && !hasDeadline && wire.LostToElection(err) {
		// etcd's client logs in for a stream with no deadline, and ends its watches on any error that it
		// knows by its text. The proxy may have ended the last stream where a member would have kept it.
		return status.Error(codes.Unavailable, "watchstream: log in again: "+rpctypes.ErrorDesc(err))
	}
	if err != nil {
		return err
	}
	if list, ok := reply.(*pb.MemberListResponse); ok {
		f.advertisedFor.Store(int64(len(list.Members)))
		for _, m := range list.Members {
			if len(m.ClientURLs) > 0 { // one that has not started has none
				m.ClientURLs = []string{f.advertise}
			}
		}
	}
	return client.SendMsg(reply)
}

// relay passes on a call of any kind. If stop is closed, it tells the client to reconnect.
func (f *forwarder) relay(ctx context.Context, method string, client grpc.ServerStream, stop <-chan struct{}) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if stop != nil {
		go func() {
			select {
			case <-stop:
				cancel(errReconnect)
			case <-ctx.Done():
			}
		}()
	}
	etcd, err := f.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method, f.options...)
	if err == nil {
		go func() {
			if err := relayRequests(client, etcd); err != nil {
				cancel(err)
			}
		}()
		err = relayResponses(etcd, client)
	}
	if _, ours := status.FromError(context.Cause(ctx)); ours && ctx.Err() != nil && status.Code(err) == codes.Canceled {
		return context.Cause(ctx)
	}
	return err
}

// relayRequests returns nil if sending fails, as the reason comes with the responses.
func relayRequests(client grpc.ServerStream, etcd grpc.ClientStream) error {
	for {
		request := new(frame)
		if err := client.RecvMsg(request); errors.Is(err, io.EOF) {
			return etcd.CloseSend()
		} else if err != nil {
			return err
		}
		if err := etcd.SendMsg(request); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func relayResponses(etcd grpc.ClientStream, client grpc.ServerStream) error {
	if header, _ := etcd.Header(); header != nil { // an error comes with the first response too
		if err := client.SendHeader(header); err != nil {
			return err
		}
	}
	for {
		reply := new(frame)
		if err := etcd.RecvMsg(reply); err != nil {
			if client.SetTrailer(etcd.Trailer()); errors.Is(err, io.EOF) {
				return nil
			}
			return err
		}
		if err := client.SendMsg(reply); err != nil {
			return err
		}
	}
}

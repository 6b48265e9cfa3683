package serve

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const memberList = "/etcdserverpb.Cluster/MemberList"

// learnerAttempts is how many refusals by a learner, for each other endpoint, make a call give up.
const learnerAttempts = 8

// unaryMethods returns the names of etcd's calls that have one request and one response.
func unaryMethods() map[string]bool {
	s := grpc.NewServer()
	defer s.Stop()
	pb.RegisterKVServer(s, nil)
	pb.RegisterLeaseServer(s, nil)
	pb.RegisterAuthServer(s, nil)
	pb.RegisterClusterServer(s, nil)
	pb.RegisterMaintenanceServer(s, nil)
	unary := make(map[string]bool)
	for service, info := range s.GetServiceInfo() {
		for _, m := range info.Methods {
			unary["/"+service+"/"+m.Name] = !m.IsClientStream && !m.IsServerStream
		}
	}
	return unary
}

// forwarder passes calls on to etcd as bytes.
type forwarder struct {
	conn      *grpc.ClientConn
	endpoints func() []string
	isUnary   map[string]bool
	// options make one attempt and log nothing. Retrying is up to the client, who knows if it is safe.
	options   []grpc.CallOption
	advertise string
	closing   <-chan struct{}
}

func newForwarder(cli *clientv3.Client, advertise string, closing <-chan struct{}) *forwarder {
	options := slices.Concat(clientcompat.CallOptions(cli), clientcompat.NoRetry(), []grpc.CallOption{grpc.ForceCodecV2(codec{})})
	return &forwarder{
		conn: cli.ActiveConnection(), endpoints: cli.Endpoints, isUnary: unaryMethods(),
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

	switch {
	case method == memberList && f.advertise != "":
		return f.unary(ctx, method, client, new(pb.MemberListResponse))
	case f.isUnary[method]:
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
	if err != nil {
		return err
	}
	if list, ok := reply.(*pb.MemberListResponse); ok {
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

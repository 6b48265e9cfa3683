package scenario

import (
	"context"
	"errors"
	"net"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// A gateway serves one watch per gRPC stream, as an API server built on etcd does.
// The watch has the stream's context, so a client's death cancels all of its own.
type gateway struct {
	pb.UnimplementedWatchServer
	watcher clientv3.Watcher
}

func serveGateway(watcher clientv3.Watcher) (address string, stop func(), err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", nil, err
	}
	server := grpc.NewServer()
	pb.RegisterWatchServer(server, &gateway{watcher: watcher})
	go func() { _ = server.Serve(listener) }() // if it fails, so do the probes
	return listener.Addr().String(), server.Stop, nil
}

func (g *gateway) Watch(stream pb.Watch_WatchServer) error {
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	responses := g.watcher.Watch(stream.Context(), string(req.GetCreateRequest().GetKey()))
	if err := stream.Send(&pb.WatchResponse{Created: true}); err != nil {
		return err
	}
	for resp := range responses {
		if err := resp.Err(); err != nil {
			return err
		}
		out := &pb.WatchResponse{}
		for _, ev := range resp.Events {
			out.Events = append(out.Events, &mvccpb.Event{Type: ev.Type, Kv: ev.Kv})
		}
		if err := stream.Send(out); err != nil {
			return err
		}
	}
	return nil
}

// A gatewayClient is a clientv3.Watcher of single keys, which takes no options.
type gatewayClient struct{ conn *grpc.ClientConn }

func dialGateway(address string) (gatewayClient, error) {
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	return gatewayClient{conn}, err
}

// open returns once the gateway has the watch.
func (c gatewayClient) open(ctx context.Context, key string) (pb.Watch_WatchClient, error) {
	stream, err := pb.NewWatchClient(c.conn).Watch(ctx)
	if err != nil {
		return nil, err
	}
	create := &pb.WatchRequest_CreateRequest{CreateRequest: &pb.WatchCreateRequest{Key: []byte(key)}}
	if err := stream.Send(&pb.WatchRequest{RequestUnion: create}); err != nil {
		return nil, err
	}
	_, err = stream.Recv()
	return stream, err
}

func (c gatewayClient) Watch(ctx context.Context, key string, _ ...clientv3.OpOption) clientv3.WatchChan {
	stream, err := c.open(ctx, key)
	responses := make(chan clientv3.WatchResponse)
	deliver := func(resp clientv3.WatchResponse) {
		select {
		case responses <- resp:
		case <-ctx.Done():
		}
	}
	go func() {
		defer close(responses)
		for err == nil {
			var in *pb.WatchResponse
			if in, err = stream.Recv(); err == nil {
				var resp clientv3.WatchResponse
				for _, ev := range in.GetEvents() {
					resp.Events = append(resp.Events, &clientv3.Event{Type: ev.Type, Kv: ev.Kv})
				}
				deliver(resp)
			}
		}
	}()
	return responses
}

func (gatewayClient) RequestProgress(context.Context) error { return errors.ErrUnsupported }

func (c gatewayClient) Close() error { return c.conn.Close() }

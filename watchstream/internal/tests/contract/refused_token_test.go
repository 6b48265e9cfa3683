package contract

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// loginCounter gives anyone a token.
type loginCounter struct {
	pb.UnimplementedAuthServer
	logins atomic.Int64
}

func (c *loginCounter) Authenticate(context.Context, *pb.AuthenticateRequest) (*pb.AuthenticateResponse, error) {
	c.logins.Add(1)
	return &pb.AuthenticateResponse{Header: header(1), Token: "token"}, nil
}

// refuseTokens is a member that accepts no token, as one with a wrong clock or JWT key does.
func refuseTokens(s *scene) error {
	for {
		req, err := s.Recv()
		if err != nil {
			return err
		}
		reason := rpctypes.ErrGRPCInvalidAuthToken
		if req.GetCreateRequest().GetStartRevision() < 0 {
			reason = rpctypes.ErrCompacted
		}
		s.send(&pb.WatchResponse{Header: header(1), WatchId: -1, Created: true, Canceled: true, CancelReason: reason.Error()})
	}
}

func TestLoginsBackOffWhileEveryTokenIsRefused(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	server, auth := grpc.NewServer(), new(loginCounter)
	pb.RegisterAuthServer(server, auth)
	pb.RegisterWatchServer(server, script{run: refuseTokens})
	go server.Serve(listener) //nolint:errcheck // it ends with Stop
	defer server.Stop()

	cli, err := clientv3.New(clientv3.Config{
		Endpoints: []string{listener.Addr().String()}, Username: "user", Password: "password", Logger: zap.NewNop(),
	})
	require.NoError(t, err)
	defer cli.Close() //nolint:errcheck // nothing is left to fail
	w := install(t, cli)

	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	w.Watch(ctx, "/k")
	require.LessOrEqual(t, auth.logins.Load(), int64(20))
}

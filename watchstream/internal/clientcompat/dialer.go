package clientcompat

import (
	"context"
	"reflect"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
)

// Dialer connects to single endpoints with a client's TLS, token and dial options.
//
// It calls Client.Dial on a copy of the client, for two reasons. Dial reads the endpoints
// without their lock, and nothing sets those of a copy. And a connection logs in through the
// client that dialled it, so a copy can be made to do that on the same connection, or not
// at all. The copy shares its token with the original.
type Dialer struct {
	original, copied *clientv3.Client
}

// NewDialer copies cli. That is a data race with a SetEndpoints at that very moment, which
// no caller outside etcd's package can lock out.
func NewDialer(cli *clientv3.Client) *Dialer {
	// Taking the lock before and after orders the copy against every other SetEndpoints.
	cli.Endpoints()
	defer cli.Endpoints()
	return &Dialer{original: cli, copied: copyClient(cli)}
}

// copyClient uses reflection only because vet objects to copying 3.7's atomic logger field.
func copyClient(cli *clientv3.Client) *clientv3.Client {
	copied := new(clientv3.Client)
	reflect.ValueOf(copied).Elem().Set(reflect.ValueOf(cli).Elem())
	return copied
}

// Conn is a connection to one endpoint.
type Conn struct {
	*grpc.ClientConn
	original *clientv3.Client
	// dialled is the client that it logs in through, and turn the right to use that.
	dialled *clientv3.Client
	turn    chan struct{}
}

// Dial returns when ctx ends, even if the client was given grpc.WithBlock.
func (d *Dialer) Dial(ctx context.Context, endpoint string) (*Conn, error) {
	c := &Conn{original: d.original, dialled: copyClient(d.copied), turn: make(chan struct{}, 1)}
	done := make(chan error)
	go func() {
		var err error
		c.ClientConn, err = c.dialled.Dial(endpoint)
		select {
		case done <- err:
		case <-ctx.Done():
			if err == nil {
				_ = c.Close()
			}
		}
	}()
	select {
	case err := <-done:
		if err != nil {
			return nil, err
		}
		return c, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Stream opens a stream, after a login if that is asked for and the client has a password.
//
// etcd's client logs in if it has a password when the stream is opened. So streams take turns to set
// that field, and a login gives up its turn as soon as the field has been read.
func (c *Conn) Stream(ctx context.Context, login bool, desc *grpc.StreamDesc, method string, opts []grpc.CallOption) (grpc.ClientStream, error) {
	select {
	case c.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	endTurn := sync.OnceFunc(func() { <-c.turn })
	defer endTurn()
	c.dialled.Username, c.dialled.Password = "", ""
	if login {
		c.dialled.Username, c.dialled.Password = c.original.Username, c.original.Password
		c.dialled.Auth = announcedAuth{clientv3.NewAuthFromAuthClient(pb.NewAuthClient(c.ClientConn), nil), endTurn}
	}
	return c.NewStream(ctx, desc, method, opts...)
}

// announcedAuth calls announce before each login.
type announcedAuth struct {
	clientv3.Auth
	announce func()
}

func (a announcedAuth) Authenticate(ctx context.Context, name, password string) (*clientv3.AuthenticateResponse, error) {
	a.announce()
	return a.Auth.Authenticate(ctx, name, password)
}

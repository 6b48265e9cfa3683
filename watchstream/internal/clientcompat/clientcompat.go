// Package clientcompat reaches what etcd's client keeps private or declares
// differently in 3.5, 3.6 and 3.7, so that one source tree serves all three.
package clientcompat

import (
	"context"
	"errors"
	"math"
	"reflect"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// NewHeader gives r a zero header of its own and returns it. The field is a value
// before 3.7, and a pointer from then on.
func NewHeader(r *clientv3.WatchResponse) *pb.ResponseHeader {
	switch h := any(&r.Header).(type) {
	case *pb.ResponseHeader:
		h.Reset()
		return h
	case **pb.ResponseHeader:
		*h = new(pb.ResponseHeader)
		return *h
	}
	panic("watchstream: unsupported version of etcd's client: WatchResponse.Header has a new type")
}

// SetCancelReason fills the field of that name, which only 3.7 exports.
func SetCancelReason(r *clientv3.WatchResponse, reason string) {
	if f := reflect.ValueOf(r).Elem().FieldByName("CancelReason"); f.IsValid() {
		f.SetString(reason)
	}
}

// Failure returns a response whose Err method returns err. It is free to copy. The
// field behind Err is private, so a stock Watcher is made to fail with err.
func Failure(err error) clientv3.WatchResponse {
	if c := status.Code(err); c == codes.Unavailable || c == codes.Internal {
		err = errors.New(err.Error()) // the stock Watcher would retry it for ever
	}
	return (&refuser{err: err}).watchThrough(nil)
}

// Stream is how watch streams are to be opened on a client.
type Stream struct {
	Options []grpc.CallOption
	// MaxSend is the client's limit on a message, and MaxReceive the same or 0 for none.
	MaxSend, MaxReceive int
}

// StreamOf returns how c opens its own watch streams, but without the limit on responses.
// etcd puts up to 1,000 revisions in one, and gRPC ends the whole stream if that is too much,
// so the engine applies the limit to each event instead.
func StreamOf(c *clientv3.Client) Stream {
	s := Stream{Options: slices.Concat(callOptions(c), codecOptions()), MaxSend: math.MaxInt32}
	for _, opt := range s.Options {
		switch limit := opt.(type) {
		case grpc.MaxSendMsgSizeCallOption:
			s.MaxSend = limit.MaxSendMsgSize
		case grpc.MaxRecvMsgSizeCallOption:
			s.MaxReceive = limit.MaxRecvMsgSize
		}
	}
	if s.MaxReceive >= math.MaxInt32 {
		s.MaxReceive = 0
	}
	s.Options = append(s.Options, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	return s
}

// callOptions returns the options, message limits among them, that c gives to its
// own watch streams.
func callOptions(c *clientv3.Client) []grpc.CallOption {
	r := &refuser{err: errors.ErrUnsupported}
	r.watchThrough(c)
	return r.opts
}

// refuser is a pb.WatchClient that notes its call options and fails.
type refuser struct {
	err  error
	opts []grpc.CallOption
}

func (r *refuser) Watch(_ context.Context, opts ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	r.opts = opts
	return nil, r.err
}

func (r *refuser) watchThrough(c *clientv3.Client) clientv3.WatchResponse {
	stock := clientv3.NewWatchFromWatchClient(r, c)
	defer stock.Close() //nolint:errcheck // it reports r.err again
	return <-stock.Watch(context.Background(), "")
}

// Package clientcompat reaches what etcd's client keeps private or declares
// differently in 3.6 and 3.7, so that one source tree serves both.
package clientcompat

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// NewHeader gives r a zero header of its own and returns it. The field is a value
// in 3.6 and a pointer in 3.7.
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

// CallOptions returns the options, message limits among them, that c gives to its
// own watch streams.
func CallOptions(c *clientv3.Client) []grpc.CallOption {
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

// Watch is what the options of one Watch call ask for.
type Watch struct {
	Spec          wire.Spec
	Revision      int64
	CreatedNotify bool
}

// 3.6 has no getters for these fields of clientv3.Op.
var (
	prevKV         = opField("prevKV")
	fragment       = opField("fragment")
	progressNotify = opField("progressNotify")
	createdNotify  = opField("createdNotify")
	filterPut      = opField("filterPut")
	filterDelete   = opField("filterDelete")

	notForWatch = []struct {
		field  int
		option string
	}{
		{opField("leaseID"), "WithLease"},
		{opField("limit"), "WithLimit"},
		{opField("sort"), "WithSort"},
		{opField("serializable"), "WithSerializable"},
		{opField("countOnly"), "WithCountOnly"},
		{opField("minModRev"), "WithMinModRev"},
		{opField("maxModRev"), "WithMaxModRev"},
		{opField("minCreateRev"), "WithMinCreateRev"},
		{opField("maxCreateRev"), "WithMaxCreateRev"},
	}
)

func opField(name string) int {
	f, ok := reflect.TypeFor[clientv3.Op]().FieldByName(name)
	if !ok {
		panic("watchstream: unsupported version of etcd's client: Op has no field " + name)
	}
	return f.Index[0]
}

// ParseWatch applies opts. It returns an error where the stock Watcher panics.
func ParseWatch(key string, opts []clientv3.OpOption) (Watch, error) {
	if len(opts) == 0 {
		return Watch{Spec: wire.Spec{Key: key}}, nil
	}
	op := new(clientv3.Op)
	op.WithKeyBytes([]byte(key))
	for _, opt := range opts {
		if opt == nil {
			return Watch{}, errors.New("watchstream: an option given to Watch is nil")
		}
		opt(op)
	}
	v := reflect.ValueOf(op).Elem()
	for _, bad := range notForWatch {
		if !v.Field(bad.field).IsZero() {
			return Watch{}, fmt.Errorf("watchstream: clientv3.%s does not apply to a watch: leave it out", bad.option)
		}
	}
	return Watch{
		Spec: wire.Spec{
			Key:            key,
			End:            string(op.RangeBytes()),
			PrevKV:         v.Field(prevKV).Bool(),
			Fragment:       v.Field(fragment).Bool(),
			ProgressNotify: v.Field(progressNotify).Bool(),
			FilterPut:      v.Field(filterPut).Bool(),
			FilterDelete:   v.Field(filterDelete).Bool(),
		},
		Revision:      op.Rev(),
		CreatedNotify: v.Field(createdNotify).Bool(),
	}, nil
}

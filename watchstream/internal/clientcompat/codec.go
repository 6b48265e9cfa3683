package clientcompat

import (
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
)

// selfCoding is a message of etcd 3.6, which has generated code to encode itself.
type selfCoding interface {
	Marshal() ([]byte, error)
	Unmarshal([]byte) error
}

// codecOptions returns the call options that encode etcd's messages fastest. gRPC
// reaches those of 3.6 through a reflective wrapper, which encodes each of them twice
// and costs more than the encoding does. Those of 3.7 need no help.
func codecOptions() []grpc.CallOption {
	if _, ok := any(&pb.WatchRequest{}).(selfCoding); !ok {
		return nil
	}
	return []grpc.CallOption{grpc.ForceCodecV2(directCodec{encoding.GetCodecV2(proto.Name)})}
}

// directCodec leaves other messages to the codec that it embeds.
type directCodec struct{ encoding.CodecV2 }

// Name is empty so that the content type stays that of the stock client.
func (directCodec) Name() string { return "" }

func (c directCodec) Marshal(v any) (mem.BufferSlice, error) {
	m, ok := v.(selfCoding)
	if !ok {
		return c.CodecV2.Marshal(v)
	}
	data, err := m.Marshal()
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (c directCodec) Unmarshal(data mem.BufferSlice, v any) error {
	m, ok := v.(selfCoding)
	if !ok {
		return c.CodecV2.Unmarshal(data, v)
	}
	buf := data.MaterializeToBuffer(mem.DefaultBufferPool())
	defer buf.Free()
	return m.Unmarshal(buf.ReadOnlyData()) // which copies what it keeps
}

package serve

import (
	"google.golang.org/grpc/mem"

	"github.com/watchstream/etcdwatch/watchstream/internal/clientcompat"
)

// frame is a message that is passed on as it came.
type frame struct{ bytes []byte }

func (f *frame) Reset() { f.bytes = nil }

// codec leaves frames alone, and encodes other messages as fast as the version of etcd's API allows.
type codec struct{}

// Name is empty so that the content type stays that of etcd's clients.
func (codec) Name() string { return "" }

func (codec) Marshal(v any) (mem.BufferSlice, error) {
	if f, ok := v.(*frame); ok {
		return mem.BufferSlice{mem.SliceBuffer(f.bytes)}, nil
	}
	return clientcompat.Codec.Marshal(v)
}

func (codec) Unmarshal(data mem.BufferSlice, v any) error {
	if f, ok := v.(*frame); ok {
		f.bytes = data.Materialize()
		return nil
	}
	return clientcompat.Codec.Unmarshal(data, v)
}

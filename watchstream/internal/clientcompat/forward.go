package clientcompat

import (
	"reflect"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/encoding/proto"
)

// Codec encodes etcd's messages of any version, as fast as that version allows.
var Codec encoding.CodecV2 = directCodec{encoding.GetCodecV2(proto.Name)}

// CallOptions returns the options, message limits among them, that c gives to its own calls.
func CallOptions(c *clientv3.Client) []grpc.CallOption { return callOptions(c) }

// HasToken reports whether c was given a token in place of a password, which only 3.7 allows.
func HasToken(c *clientv3.Client) bool {
	token := reflect.ValueOf(c).Elem().FieldByName("Token")
	return token.IsValid() && !token.IsZero()
}

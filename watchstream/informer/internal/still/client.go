// Package still stands in for etcd in the informer's examples, which must not
// import etcd's server. Its keys never change.
package still

import (
	"context"
	"maps"
	"slices"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Client returns a client that answers every read with all the given keys and
// values, at revision 1, and whose watches stay silent.
func Client(values map[string]string) *clientv3.Client {
	s := server{values: values}
	return &clientv3.Client{KV: s, Watcher: s}
}

type server struct {
	clientv3.KV
	clientv3.Watcher
	values map[string]string
}

func (s server) Get(context.Context, string, ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	resp := &clientv3.GetResponse{Header: &pb.ResponseHeader{Revision: 1}}
	for _, key := range slices.Sorted(maps.Keys(s.values)) {
		resp.Kvs = append(resp.Kvs, &mvccpb.KeyValue{Key: []byte(key), Value: []byte(s.values[key]), CreateRevision: 1, ModRevision: 1, Version: 1})
	}
	return resp, nil
}

func (server) Watch(context.Context, string, ...clientv3.OpOption) clientv3.WatchChan { return nil }

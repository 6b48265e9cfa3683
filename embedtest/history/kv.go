package history

import (
	"context"
	"reflect"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// KV returns kv with its puts, deletes and transactions recorded. Any number of
// clients of the cluster may be wrapped. A delete of a range is sent
// WithPrevKV, to learn which keys it took. After a compaction through it, events
// up to that revision may lack their previous values, as etcd's do.
func (h *History) KV(kv clientv3.KV) clientv3.KV { return recordingKV{kv, h} }

type recordingKV struct {
	clientv3.KV
	history *History
}

func (kv recordingKV) Put(ctx context.Context, key, value string, opts ...clientv3.OpOption) (*clientv3.PutResponse, error) {
	resp, err := kv.Do(ctx, clientv3.OpPut(key, value, opts...))
	return resp.Put(), err
}

func (kv recordingKV) Delete(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.DeleteResponse, error) {
	resp, err := kv.Do(ctx, clientv3.OpDelete(key, opts...))
	return resp.Del(), err
}

// Compact is recorded first, since it takes effect before it returns, and may do so even if it fails.
func (kv recordingKV) Compact(ctx context.Context, rev int64, opts ...clientv3.CompactOption) (*clientv3.CompactResponse, error) {
	h := kv.history
	for old := h.compacted.Load(); rev > old; old = h.compacted.Load() {
		h.compacted.CompareAndSwap(old, rev)
	}
	return kv.KV.Compact(ctx, rev, opts...)
}

func (kv recordingKV) Txn(ctx context.Context) clientv3.Txn { return &recordingTxn{kv: kv, ctx: ctx} }

func (kv recordingKV) Do(ctx context.Context, op clientv3.Op) (clientv3.OpResponse, error) {
	if op.IsGet() {
		return kv.KV.Do(ctx, op)
	}
	h := kv.history
	h.mu.Lock()
	w := h.truth.begin()
	h.mu.Unlock()

	resp, err := kv.KV.Do(ctx, withDeletedKeys(op))

	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		h.truth.doubt(w)
		return resp, err
	}
	del, txn := (*pb.DeleteRangeResponse)(resp.Del()), (*pb.TxnResponse)(resp.Txn())
	rev := max((*pb.PutResponse)(resp.Put()).GetHeader().GetRevision(), del.GetHeader().GetRevision(), txn.GetHeader().GetRevision())
	h.truth.acknowledge(w, rev, slices.DeleteFunc(changesOf(op, del, txn), func(c change) bool { return !h.covers(c.key) }))
	return resp, nil
}

func (h *History) covers(key string) bool { return strings.HasPrefix(key, h.prefix) }

func withDeletedKeys(op clientv3.Op) clientv3.Op {
	switch {
	case op.IsDelete() && len(op.RangeBytes()) > 0:
		clientv3.WithPrevKV()(&op)
	case op.IsTxn():
		cmps, then, otherwise := op.Txn()
		then, otherwise = slices.Clone(then), slices.Clone(otherwise)
		for _, ops := range [][]clientv3.Op{then, otherwise} {
			for i := range ops {
				ops[i] = withDeletedKeys(ops[i])
			}
		}
		return clientv3.OpTxn(cmps, then, otherwise)
	}
	return op
}

// changesOf returns what op did, given its response if it is a delete or a transaction.
func changesOf(op clientv3.Op, del *pb.DeleteRangeResponse, txn *pb.TxnResponse) (changes []change) {
	switch {
	case op.IsPut():
		value := op.ValueBytes()
		return []change{{key: string(op.KeyBytes()), value: hash(value), anyValue: len(value) == 0 && flag(&op, "ignoreValue")}}
	case op.IsDelete() && len(op.RangeBytes()) > 0:
		for _, kv := range del.PrevKvs {
			changes = append(changes, change{key: string(kv.Key), deleted: true})
		}
	case op.IsDelete() && del.Deleted > 0:
		return []change{{key: string(op.KeyBytes()), deleted: true}}
	case op.IsTxn():
		_, ops, otherwise := op.Txn()
		if !txn.Succeeded {
			ops = otherwise
		}
		for i, resp := range txn.Responses {
			changes = append(changes, changesOf(ops[i], resp.GetResponseDeleteRange(), resp.GetResponseTxn())...)
		}
	}
	return changes
}

// flag reads an option for which client 3.6 has no getter.
func flag(op *clientv3.Op, name string) bool {
	return reflect.ValueOf(op).Elem().FieldByName(name).Bool()
}

type recordingTxn struct {
	kv              recordingKV
	ctx             context.Context
	cmps            []clientv3.Cmp
	then, otherwise []clientv3.Op
}

func (t *recordingTxn) If(cmps ...clientv3.Cmp) clientv3.Txn {
	t.cmps = append(t.cmps, cmps...)
	return t
}

func (t *recordingTxn) Then(ops ...clientv3.Op) clientv3.Txn {
	t.then = append(t.then, ops...)
	return t
}

func (t *recordingTxn) Else(ops ...clientv3.Op) clientv3.Txn {
	t.otherwise = append(t.otherwise, ops...)
	return t
}

func (t *recordingTxn) Commit() (*clientv3.TxnResponse, error) {
	resp, err := t.kv.Do(t.ctx, clientv3.OpTxn(t.cmps, t.then, t.otherwise))
	return resp.Txn(), err
}

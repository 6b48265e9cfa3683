package mirror

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const (
	// How long a first attempt may take. The client never gives up on a dead
	// link by itself, and the next attempt goes to the next member.
	keyPatience   = time.Second
	rangePatience = 10 * time.Second

	firstPage  = 128
	pageGrowth = 8
	pageBytes  = 8 << 20
	// keyOverhead is roughly what a key adds to a page beyond its text.
	keyOverhead = 32
)

// remote is the prefix in etcd. All its reads are linearizable.
type remote struct {
	kv         clientv3.KV
	watcher    clientv3.Watcher
	prefix     string
	start, end string
	config     *Config
	monitor    *monitor
	// overtaken is set for good once an event has arrived behind a progress
	// notification that covered it. That can happen when a member that was
	// probed is then downgraded.
	overtaken atomic.Bool
	// away is set while the latest read found no member that could serve it.
	away atomic.Bool
}

func newRemote(cli *clientv3.Client, prefix string, config *Config, m *monitor) *remote {
	all := clientv3.OpGet(prefix, clientv3.WithPrefix())
	if config.SingleKey {
		all = clientv3.OpGet(prefix, clientv3.WithRange(wire.OnlyKey(prefix)))
	}
	return &remote{
		kv:      cli.KV,
		watcher: cli.Watcher,
		prefix:  prefix,
		start:   string(all.KeyBytes()),
		end:     string(all.RangeBytes()),
		config:  config,
		monitor: m,
	}
}

// attempt sends one read.
func (r *remote) attempt(ctx context.Context, timeout time.Duration, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if r.config.ReadsAwaitLeader || r.away.Load() {
		ctx = wire.WithoutRequireLeader(ctx)
	}
	resp, err := r.kv.Get(ctx, key, opts...)
	code := codeOf(err)
	r.away.Store(code == codes.DeadlineExceeded || code == codes.Unavailable)
	if err == nil {
		r.monitor.heard()
	} else if code == codes.DeadlineExceeded {
		err = status.Errorf(codes.DeadlineExceeded, "no answer within %v", timeout)
	}
	return resp, err
}

// get retries until etcd answers or ctx ends. Each timeout doubles the time
// allowed, up to 16 times patience, in case the link is slow and not dead.
//
// An error that get returns is the caller's to record, since some are routine.
func (r *remote) get(ctx context.Context, patience time.Duration, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	retry := backoff.Backoff{First: 10 * time.Millisecond, Limit: time.Second}
	for timeout := patience; ; retry.Sleep(ctx) {
		resp, err := r.attempt(ctx, timeout, key, opts...)
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		switch code := codeOf(err); {
		case err == nil:
			r.monitor.record(reading, nil)
			return resp, nil
		case code == codes.DeadlineExceeded:
			timeout = min(2*timeout, 16*patience)
		case code != codes.Unavailable:
			return nil, err
		}
		r.monitor.record(reading, err)
	}
}

// revisionOnly returns the options of the cheapest read of r.start that gives
// etcd's revision. That key is used because the user may be permitted to read
// nothing outside the prefix.
func (r *remote) revisionOnly(s *Snapshot) []clientv3.OpOption {
	opts := []clientv3.OpOption{clientv3.WithCountOnly()}
	if s.epoch.isEtcd {
		opts = append(opts, clientv3.WithRange(wire.OnlyKey(r.start)))
	}
	return opts
}

// present returns the header of a read at etcd's present revision. If that
// proves that the cluster was rolled back or replaced after s, it ends the epoch of s.
func (r *remote) present(ctx context.Context, s *Snapshot) (*pb.ResponseHeader, error) {
	for reads := 1; ; reads++ {
		resp, err := r.get(ctx, keyPatience, r.start, r.revisionOnly(s)...)
		if err != nil {
			if ctx.Err() == nil {
				r.monitor.record(reading, err)
			}
			return nil, err
		}
		err = s.contradiction(resp.Header)
		if err != nil && reads < wire.Witnesses {
			continue
		}
		if err != nil {
			s.epoch.end(err)
		}
		return resp.Header, nil
	}
}

// list reads the prefix at the revision of the header that it returns.
func (r *remote) list(ctx context.Context) (*tree, *pb.ResponseHeader, error) {
	keys, from, limit := newTree(), r.start, int64(firstPage)
	maxPage := r.config.MaxPage
	var first *pb.ResponseHeader
	for {
		if maxPage > 0 {
			limit = min(limit, maxPage)
		}
		page, err := r.get(ctx, rangePatience, from,
			clientv3.WithRange(r.end), clientv3.WithRev(first.GetRevision()), clientv3.WithLimit(limit))
		if status.Code(err) == codes.ResourceExhausted && limit > 1 {
			maxPage = limit / 2 // gRPC's own refusal of a message that is too large
			continue
		}
		if err != nil {
			return nil, nil, err
		}
		if first == nil {
			first = page.Header
		} else if page.Header.GetClusterId() != first.GetClusterId() {
			return nil, nil, wire.ErrClusterChanged
		}

		var bytes int64
		for _, kv := range page.Kvs {
			keys.Load(newKeyValue(kv))
			bytes += int64(len(kv.Key)+len(kv.Value)) + keyOverhead
		}
		n := int64(len(page.Kvs))
		if !page.More || n == 0 {
			return keys, first, nil
		}
		from = string(page.Kvs[n-1].Key) + "\x00"
		limit = max(1, min(limit*pageGrowth, pageBytes*n/bytes))
	}
}

// holds reports whether the prefix equals s at the revision of the header that it
// returns. It does if no key has been put since s and the number of keys is the
// same, for then none was deleted either. It costs etcd a pass over the prefix.
func (r *remote) holds(ctx context.Context, s *Snapshot) (bool, *pb.ResponseHeader, error) {
	resp, err := r.get(ctx, rangePatience, r.start, clientv3.WithRange(r.end),
		clientv3.WithMinModRev(s.revision+1), clientv3.WithKeysOnly(), clientv3.WithLimit(1))
	if err == nil {
		return len(resp.Kvs) == 0 && resp.Count == int64(s.Len()), resp.Header, nil
	}
	if s.epoch.isEtcd {
		return false, nil, err
	}
	// Other servers may lack the filter.
	keys, header, err := r.list(ctx)
	if err != nil {
		return false, nil, err
	}
	return len(diff(s.keys, keys)) == 0, header, nil
}

// codeOf returns the gRPC code of an error in any form that clientv3 gives it.
func codeOf(err error) codes.Code {
	if e, ok := errors.AsType[rpctypes.EtcdError](err); ok {
		return e.Code()
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return codes.DeadlineExceeded
	}
	return status.Code(err)
}

// refused reports whether etcd turned down the user, and not just one attempt.
func refused(err error) bool {
	return codeOf(err) == codes.PermissionDenied ||
		errors.Is(err, rpctypes.ErrUserEmpty) || errors.Is(err, rpctypes.ErrAuthFailed)
}

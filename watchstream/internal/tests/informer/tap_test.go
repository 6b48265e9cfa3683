package informer

import (
	"context"
	"sync/atomic"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A tap stands between an informer and real etcd. It counts requests, holds
// answers back, and can play a server that embedded etcd cannot be made into.
// Its settings are made before the informer starts.
type tap struct {
	clientv3.KV
	clientv3.Watcher

	// after is called with etcd's answer in hand, n counting that kind of read.
	after func(kind readKind, n int64)
	// old refuses the version probe as etcd before 3.5.24 does.
	old bool
	// kine names no member and has no revision filter.
	kine bool

	reads            [3]atomic.Int64
	watches          atomic.Int64
	progressRequests atomic.Int64

	// inject delivers a response on the open watch, ahead of any that is held.
	inject chan clientv3.WatchResponse
	// gate is full while the watch's responses are held back. A wait for a mutex would stop virtual time.
	gate chan struct{}
	// lose makes the watch lose its responses, of which lost counts the events.
	lose atomic.Bool
	lost atomic.Int64
}

type readKind int

const (
	pageRead readKind = iota
	barrierRead
	checkRead
)

func newTap(cli *clientv3.Client) *tap {
	return &tap{KV: cli.KV, Watcher: cli.Watcher, inject: make(chan clientv3.WatchResponse), gate: make(chan struct{}, 1)}
}

// hold holds back the watch's responses until release.
func (t *tap) hold()    { t.gate <- struct{}{} }
func (t *tap) release() { <-t.gate }

func (t *tap) client() *clientv3.Client { return &clientv3.Client{KV: t, Watcher: t} }

// pause holds the answer to the nth read of a kind until resume is called.
func (t *tap) pause(kind readKind, n int64) (paused <-chan struct{}, resume func()) {
	reached, release := make(chan struct{}), make(chan struct{})
	t.after = func(k readKind, i int64) {
		if k == kind && i == n {
			close(reached)
			<-release
		}
	}
	return reached, func() { close(release) }
}

func (t *tap) Get(ctx context.Context, key string, opts ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	kind := pageRead
	if op := clientv3.OpGet(key, opts...); op.IsCountOnly() {
		kind = barrierRead
	} else if op.MinModRev() > 0 {
		kind = checkRead
	}
	if t.kine && kind == checkRead {
		return nil, status.Error(codes.Unimplemented, "minModRevision is not implemented")
	}
	resp, err := t.KV.Get(ctx, key, opts...)
	if err != nil {
		return nil, err
	}
	if t.kine {
		resp.Header.MemberId = 0
	}
	if n := t.reads[kind].Add(1); t.after != nil {
		t.after(kind, n)
	}
	return resp, nil
}

func (t *tap) RequestProgress(ctx context.Context) error {
	t.progressRequests.Add(1)
	return t.Watcher.RequestProgress(ctx)
}

func (t *tap) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	// Only the watch of the prefix starts at a revision. The others belong to the probe.
	if revision := clientv3.OpGet(key, opts...).Rev(); revision <= 0 {
		if t.old && revision < 0 {
			opts = append(opts, clientv3.WithRev(0)) // leaves the empty range to be refused
		}
		return t.Watcher.Watch(ctx, key, opts...)
	}
	in, out := t.Watcher.Watch(ctx, key, opts...), make(chan clientv3.WatchResponse)
	t.watches.Add(1)
	send := func(resp clientv3.WatchResponse) {
		select {
		case out <- resp:
		case <-ctx.Done():
		}
	}
	go func() {
		for resp := range in {
			t.hold()
			lose := t.lose.Load()
			t.release()
			if lose {
				t.lost.Add(int64(len(resp.Events)))
			} else {
				send(resp)
			}
		}
	}()
	go func() {
		for {
			select {
			case resp := <-t.inject:
				send(resp)
			case <-ctx.Done():
				return
			}
		}
	}()
	return out
}

// failure is how a watch ends for a reason other than compaction.
var failure = clientv3.WatchResponse{Canceled: true}

// compacted is how a watch ends with rpctypes.ErrCompacted.
var compacted = clientv3.WatchResponse{Canceled: true, CompactRevision: 1}

// progressNow returns progress at the present revision.
func (f *fixture) progressNow() clientv3.WatchResponse {
	ctx, cancel := context.WithCancel(f.ctx)
	defer cancel()
	// Taken from a real response, because the type of Header differs between clients.
	resp := <-f.cluster.Client().Watch(ctx, "none", clientv3.WithCreatedNotify())
	resp.Created = false
	return resp
}

package failover

import (
	"context"
	"reflect"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
)

// race is a call's first attempt, and what is done about it once it is overdue.
type race struct {
	calls *calls
	first placement
	// repeatable is asked at most once. again makes a second attempt, which is routed by its context.
	repeatable func() bool
	again      func(context.Context) error
	// abandon ends the first attempt, once a second has won.
	abandon context.CancelFunc
}

// run calls first, and reports whether a second attempt has won. None is in flight when it returns.
// over ends them, and must be cancelled by stop.
func (r *race) run(over context.Context, stop context.CancelFunc, first func() error) (secondWon bool, err error) {
	var watcher sync.WaitGroup
	var won bool
	watcher.Add(1)
	began := time.Now()
	timer := time.AfterFunc(r.calls.overdueAfter(), func() {
		defer watcher.Done()
		won = r.watch(over)
	})
	err = first()
	r.calls.learn(time.Since(began))
	if c := r.first.conn.Load(); c != nil && err == nil {
		c.heard.Store(true)
	}
	if timer.Stop() {
		return false, err
	}
	stop()
	watcher.Wait()
	return won && err != nil, err
}

// watch has the first attempt's member checked, and makes second attempts while that is outdone.
func (r *race) watch(ctx context.Context) (won bool) {
	m := r.calls.monitor
	repeatable := r.repeatable()
	retry := backoff.Backoff{First: m.timeout / 8, Limit: m.timeout}
	for ; ctx.Err() == nil; backoff.Sleep(ctx, m.timeout/32) {
		c := r.first.conn.Load()
		if c == nil { // it is waiting for a connection
			backoff.Sleep(ctx, m.timeout/8)
			continue
		}
		m.doubt(c)
		if !repeatable {
			return false
		}
		if !m.view.Load().leaves(c) || !r.calls.budget.take() {
			continue
		}
		err := r.again((&placement{calls: r.calls, notOn: c.ID}).in(ctx))
		if err == nil {
			r.calls.budget.refund()
			r.abandon()
			return true
		}
		if !passing(err) {
			return false
		}
		retry.Sleep(ctx)
	}
	return false
}

// leaves reports whether what is in flight on c is worth a second attempt. That is so if c is outdone,
// or was closed for that reason.
func (v *view) leaves(c *connection) bool {
	return slices.Contains(v.Outdone, c.ID) || c.dropped.Load()
}

// overdueAfter follows how long calls take, so that a cluster that is always slow gets no more checks.
func (c *calls) overdueAfter() time.Duration {
	return c.monitor.timeout/16 + 2*time.Duration(c.usual.Load())
}

func (c *calls) learn(took time.Duration) {
	usual := time.Duration(c.usual.Load())
	c.usual.Store(int64(usual + (min(took, c.monitor.timeout/8)-usual)/16))
}

// invoke makes a unary call through send.
func (c *calls) invoke(ctx context.Context, method string, req, reply any, opts []grpc.CallOption, send func(context.Context, any, []grpc.CallOption) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var second any
	var results *outputs
	r := &race{calls: c, first: placement{calls: c}, abandon: cancel}
	r.repeatable = func() bool {
		return reflect.TypeOf(reply).Kind() == reflect.Pointer && repeatable(method, req, codecOf(opts))
	}
	r.again = func(ctx context.Context) error {
		second, results = reflect.New(reflect.TypeOf(reply).Elem()).Interface(), new(outputs)
		return send(ctx, second, results.divert(opts))
	}
	secondWon, err := r.run(ctx, cancel, func() error { return send(r.first.in(ctx), reply, opts) })
	if !secondWon {
		return err
	}
	results.copyTo(opts)
	reflect.ValueOf(reply).Elem().Set(reflect.ValueOf(second).Elem())
	return nil
}

// outputs is what gRPC writes through the options of a second attempt, which must not touch the caller's.
type outputs struct {
	header, trailer metadata.MD
	peer            peer.Peer
}

func (o *outputs) divert(opts []grpc.CallOption) []grpc.CallOption {
	opts = slices.DeleteFunc(slices.Clone(opts), func(opt grpc.CallOption) bool {
		switch opt.(type) {
		case grpc.HeaderCallOption, grpc.TrailerCallOption, grpc.PeerCallOption, grpc.OnFinishCallOption:
			return true
		default:
			return false
		}
	})
	return append(opts, grpc.Header(&o.header), grpc.Trailer(&o.trailer), grpc.Peer(&o.peer))
}

func (o *outputs) copyTo(opts []grpc.CallOption) {
	for _, opt := range opts {
		switch opt := opt.(type) {
		case grpc.HeaderCallOption:
			*opt.HeaderAddr = o.header
		case grpc.TrailerCallOption:
			*opt.TrailerAddr = o.trailer
		case grpc.PeerCallOption:
			*opt.PeerAddr = o.peer
		}
	}
}

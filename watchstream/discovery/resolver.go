package discovery

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/resolver"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/mirror"
)

// settleTime is how long a change waits for the changes that follow it. Without it, gRPC
// would connect and disconnect its way through all the history that an outage held back.
const settleTime = 10 * time.Millisecond

// A follower is the resolver of one gRPC connection.
type follower struct {
	cli    *clientv3.Client
	prefix string
	conn   resolver.ClientConn
	log    *zap.Logger

	doubts  chan struct{} // holds a ResolveNow that has yet to be acted on
	cancel  context.CancelFunc
	running sync.WaitGroup

	// One goroutine at a time uses the rest.

	backends backends
	// published is what gRPC was last given. It starts empty, so gRPC is not told of a
	// service that has yet to get a backend, and lets calls wait as it does with etcd's resolver.
	published addresses
	// failed is set while the last thing that gRPC was told is an error.
	failed bool
}

func follow(cli *clientv3.Client, prefix string, conn resolver.ClientConn) *follower {
	open, log := lifeOf(cli)
	ctx, cancel := context.WithCancel(context.Background())
	f := &follower{cli: cli, prefix: prefix, conn: conn, log: log, doubts: make(chan struct{}, 1), cancel: cancel}
	f.running.Go(func() {
		// The first list may be denied, and the permission granted later.
		for retry := newRetry(); ctx.Err() == nil; retry.Sleep(ctx) {
			err := f.run(ctx, open)
			if open.Err() != nil {
				f.fail(ctx, errClientClosed)
				return
			}
			f.fail(ctx, err)
		}
	})
	return f
}

// ResolveNow is how gRPC says that a connection to a backend has failed.
func (f *follower) ResolveNow(resolver.ResolveNowOptions) {
	select {
	case f.doubts <- struct{}{}:
	default:
	}
}

// Close stops the resolver and waits for its goroutines.
func (f *follower) Close() {
	f.cancel()
	f.running.Wait()
}

// run passes on the records of one mirror, and returns why that stopped. open ends with the client.
func (f *follower) run(ctx, open context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var verifying sync.WaitGroup
	defer verifying.Wait()
	defer cancel()
	defer context.AfterFunc(open, cancel)()

	listed, err := f.list(ctx)
	if err != nil {
		return err
	}
	records := mirror.Start(ctx, f.cli, f.prefix, mirror.Config{
		Log:              f.log,
		Backlog:          1, // An update is only a sign to look at the latest snapshot, so none need be queued.
		Heartbeat:        0, // It would cost etcd a steady load for every service of every client.
		FirstList:        listed,
		ReadsAwaitLeader: true,
		StreamName:       "discovery",
	})
	defer records.Stop()
	verifying.Go(func() { f.verifyOnDoubt(ctx, records) })
	return f.relay(ctx, records)
}

func (f *follower) relay(ctx context.Context, records *mirror.Mirror) error {
	for _, err := range records.Updates(ctx, 0) {
		if err != nil {
			return err
		}
		if len(f.published) > 0 {
			backoff.Sleep(ctx, settleTime)
		}
		snapshot, err := records.Latest(ctx)
		if err != nil {
			return err
		}
		f.publish(snapshot.All())
	}
	return nil
}

// verifyOnDoubt has the mirror check its copy against etcd when a backend fails. etcd's own
// Watcher is silent on a dead link and after a restore, and only a consistent read makes the
// mirror notice.
func (f *follower) verifyOnDoubt(ctx context.Context, records *mirror.Mirror) {
	// Every client loses a backend at once, and gRPC asks again for as long as it is down.
	pace := backoff.Backoff{First: time.Second, Limit: 30 * time.Second}
	for ; ; pace.Sleep(ctx) {
		select {
		case <-f.doubts:
		case <-ctx.Done():
			return
		}
		if _, err := records.Consistent(ctx); err != nil && !errors.Is(err, mirror.ErrStopped) {
			f.report(ctx, err)
		}
	}
}

// publish gives gRPC the addresses in records, unless it has them.
func (f *follower) publish(records iter.Seq[mirror.KeyValue]) {
	f.backends = f.backends.next(records, f.log)
	addrs := f.backends.addresses()
	if !f.failed && maps.Equal(addrs, f.published) {
		return
	}
	f.published, f.failed = addrs, false
	_ = f.conn.UpdateState(addrs.state()) // An error asks for other addresses, which the watch will bring.
}

// fail reports an error that the next publish must take back, even if it has nothing new.
func (f *follower) fail(ctx context.Context, err error) {
	if f.report(ctx, err) {
		f.failed = true
	}
}

// report tells gRPC, which fails calls with err only if it has no address that works. It does
// not if ctx has ended, since the request was then cut short and did not fail.
func (f *follower) report(ctx context.Context, err error) (told bool) {
	if ctx.Err() != nil {
		return false
	}
	f.log.Warn("cannot read a service's records", zap.String("prefix", f.prefix), zap.Error(err))
	// Not wrapped: etcd's status code must not pass for a backend's.
	f.conn.ReportError(fmt.Errorf("discovery: reading %q from etcd: %s", f.prefix, err.Error()))
	return true
}

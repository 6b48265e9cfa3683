package informer

import (
	"context"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/embedtest"
	"github.com/watchstream/etcdwatch/watchstream/informer"
)

// During a rolling upgrade, only some members keep progress behind the events that it covers.

// useProgress reads a quiet prefix until that needs no check.
func (f *fixture) useProgress(tap *tap, inf *informer.Informer) {
	f.Helper()
	for range 10 {
		checks := tap.reads[checkRead].Load()
		f.write(elsewhere)
		f.read(inf)
		time.Sleep(100 * time.Millisecond) // for an answer that came second
		if tap.progressRequests.Load() > 0 && tap.reads[checkRead].Load() == checks {
			return
		}
	}
	f.Fatal("progress is not in use")
}

func TestAReadHasAnEventThatAnOldMembersProgressOvertook(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := namespacedFixture(t)
		var old oldMember
		tap := newTap(f.client(kind, old.option))
		inf := f.start(tap.client())
		f.useProgress(tap, inf)

		old.takeOver()
		f.write(put("a", "1"))
		f.write(elsewhere)
		read := f.readLater(inf)
		time.Sleep(time.Second)
		require.Positive(t, old.held.Load())
		old.sendEvents()
		f.requireTrue(read(), "a=1")
	})
}

func TestProgressIsUsedWhicheverMemberTheWatchIsOn(t *testing.T) {
	onBothWatchers(t, func(t *testing.T, kind watcherKind) {
		f := newFixture(t, embedtest.Start(t, embedtest.WithMembers(3)))
		cli := f.client(kind)
		for range 3 {
			tap := newTap(cli)
			f.useProgress(tap, f.start(tap.client()))
			require.EqualValues(t, 1, tap.watches.Load())
		}
	})
}

// oldMember turns a client's watch streams into those of a member from before etcd 3.5.24.
type oldMember struct {
	// serving is set once new streams lead to it, and holding while it keeps events back.
	serving, holding atomic.Bool
	// held counts the responses that it has kept back.
	held atomic.Int64

	mu     sync.Mutex
	breaks []context.CancelFunc
}

// takeOver breaks the open streams. From then on, progress overtakes events.
func (o *oldMember) takeOver() {
	o.holding.Store(true)
	o.serving.Store(true)
	o.breakStreams()
	time.Sleep(time.Second) // for the Watcher to reconnect
}

// sendEvents breaks the streams again, so that the events come only if the Watcher resumes from before them.
func (o *oldMember) sendEvents() {
	o.holding.Store(false)
	o.breakStreams()
}

func (o *oldMember) breakStreams() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, cancel := range o.breaks {
		cancel()
	}
}

func (o *oldMember) option(cfg *clientv3.Config) {
	cfg.DialOptions = append(cfg.DialOptions, grpc.WithChainStreamInterceptor(o.intercept))
}

func (o *oldMember) intercept(
	ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	if !strings.HasSuffix(method, "/Watch") {
		return open(ctx, desc, conn, method, opts...)
	}
	breakable, cancel := context.WithCancel(ctx)
	o.mu.Lock()
	o.breaks = append(o.breaks, cancel)
	o.mu.Unlock()
	stream, err := open(breakable, desc, conn, method, opts...)
	return &upgradeStream{ClientStream: stream, ctx: ctx, member: o, isOld: o.serving.Load()}, err
}

type upgradeStream struct {
	grpc.ClientStream
	ctx    context.Context
	member *oldMember
	isOld  bool
}

func (s *upgradeStream) RecvMsg(m any) error {
	resp := m.(*pb.WatchResponse)
	for {
		switch err := s.ClientStream.RecvMsg(resp); {
		case status.Code(err) == codes.Canceled && s.ctx.Err() == nil:
			return status.Error(codes.Unavailable, "the stream broke")
		case err != nil || !s.isOld:
			return err
		case len(resp.Events) > 0 && s.member.holding.Load():
			s.member.held.Add(1)
			resp.Reset()
			continue
		}
		resp.Header.MemberId++
		if resp.CancelReason == rpctypes.ErrCompacted.Error() {
			resp.CancelReason = "mvcc: watcher range is empty"
		}
		return nil
	}
}

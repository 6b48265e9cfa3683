package contract

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/server/v3/proxy/grpcproxy/adapter"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/watchstream/etcdwatch/watchstream"
)

// These tests need a server that misbehaves on cue. They run in virtual time.

// script is a pb.WatchServer that runs a function for each stream.
type script struct {
	pb.UnimplementedWatchServer
	run func(*scene) error
}

func (s script) Watch(stream pb.Watch_WatchServer) error { return s.run(&scene{stream}) }

func scripted(t *testing.T, run func(*scene) error, opts ...watchstream.Option) *watchstream.Watcher {
	w := watchstream.NewFromWatchClient(adapter.WatchServerToWatchClient(script{run: run}), opts...)
	t.Cleanup(func() { _ = w.Close() })
	return w
}

type scene struct{ pb.Watch_WatchServer }

func header(rev int64) *pb.ResponseHeader {
	return &pb.ResponseHeader{ClusterId: 1, MemberId: 1, Revision: rev}
}

func (s *scene) send(responses ...*pb.WatchResponse) {
	for _, r := range responses {
		_ = s.Send(r) // the client may have left
	}
}

// accept refuses probes as etcd does, and answers the next real create. It returns
// that create, which is nil if the stream has ended.
func (s *scene) accept() *pb.WatchCreateRequest {
	for {
		req, err := s.Recv()
		switch create := req.GetCreateRequest(); {
		case err != nil:
			return nil
		case create == nil:
		case create.StartRevision < 0:
			s.send(&pb.WatchResponse{
				Header: header(1), WatchId: -1, Created: true, Canceled: true, CancelReason: rpctypes.ErrCompacted.Error(),
			})
		default:
			s.send(created(create.WatchId))
			return create
		}
	}
}

// idle accepts creates until the stream ends.
func (s *scene) idle() error {
	for s.accept() != nil { //nolint:revive // accepting is all there is to do
	}
	return nil
}

func created(id int64) *pb.WatchResponse {
	return &pb.WatchResponse{Header: header(1), WatchId: id, Created: true}
}

func event(id, rev int64) *pb.WatchResponse {
	return &pb.WatchResponse{Header: header(rev), WatchId: id, Events: []*mvccpb.Event{{Kv: &mvccpb.KeyValue{ModRevision: rev}}}}
}

func TestUnreadEventsComeBeforeTheErrorThatEndsTheStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := scripted(t, func(s *scene) error {
			id := s.accept().GetWatchId()
			s.send(event(id, 2), event(id, 3), event(id, 4))
			return rpctypes.ErrGRPCNoLeader
		})
		ch := w.Watch(t.Context(), "/k")
		time.Sleep(time.Minute)
		expect(t, ch, 2, 3, 4)
		requireSame(t, rpctypes.ErrNoLeader, ending(t, ch))
	})
}

func TestAnEndedWatchThatNobodyReadsGoesWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := scripted(t, func(s *scene) error {
			id := s.accept().GetWatchId()
			s.send(event(id, 2), event(id, 3))
			return errors.New("fatal")
		})
		ctx, cancel := context.WithCancel(t.Context())
		ch := w.Watch(ctx, "/k")
		synctest.Wait()
		require.Positive(t, w.Stats().BacklogBytes)
		cancel()
		synctest.Wait()
		require.Zero(t, w.Stats().BacklogBytes)
		expect(t, ch, 2)
		expectClosed(t, ch)
	})
}

func TestAFailingServerIsRetriedWithBackoff(t *testing.T) {
	for _, code := range []codes.Code{codes.Internal, codes.Unavailable} {
		for _, answersFirst := range []bool{false, true} {
			t.Run(fmt.Sprint(code, "/", answersFirst), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					var streams atomic.Int64
					recovery := time.Now().Add(time.Minute)
					w := scripted(t, func(s *scene) error {
						streams.Add(1)
						if time.Now().After(recovery) {
							s.send(event(s.accept().GetWatchId(), 2))
							return s.idle()
						}
						if answersFirst {
							s.accept()
						}
						return status.Error(code, "try again")
					})
					opened := opening(t.Context(), w, "/k")
					time.Sleep(3 * time.Second)
					require.LessOrEqual(t, streams.Load(), int64(40))

					time.Sleep(time.Until(recovery))
					expect(t, <-opened, 2)
					require.LessOrEqual(t, time.Since(recovery), time.Second, "the backoff has a cap")
				})
			})
		}
	}
}

func TestACancelByTheServerIsAnError(t *testing.T) {
	for reason, want := range map[string]string{"": "gave no reason", "out of memory": "out of memory"} {
		synctest.Test(t, func(t *testing.T) {
			w := scripted(t, func(s *scene) error {
				s.send(&pb.WatchResponse{WatchId: s.accept().GetWatchId(), Canceled: true, CancelReason: reason})
				return s.idle()
			})
			require.ErrorContains(t, ending(t, w.Watch(t.Context(), "/k")), want)
		})
	}
}

func TestStrayResponsesReachNoWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cancelled := make(chan struct{})
		w := scripted(t, func(s *scene) error {
			live, dead := s.accept().GetWatchId(), s.accept().GetWatchId()
			<-cancelled
			s.send(
				event(dead, 2), event(99, 2), event(-1, 2), created(live), created(dead),
				&pb.WatchResponse{Header: header(3), WatchId: dead},
				&pb.WatchResponse{Header: header(3), WatchId: live},
				&pb.WatchResponse{Header: header(3), WatchId: -1},
				&pb.WatchResponse{WatchId: 99, Canceled: true},
				&pb.WatchResponse{},
				event(live, 4), event(live, 4), event(live, 5),
			)
			return s.idle()
		})
		ctx, cancel := context.WithCancel(t.Context())
		live, dead := w.Watch(t.Context(), "/live"), w.Watch(ctx, "/dead")
		cancel()
		expectClosed(t, dead)
		close(cancelled)
		expect(t, live, 4, 5)
	})
}

// flakyLogin fails to open a stream, as etcd's client does when it cannot log in.
type flakyLogin struct {
	pb.WatchClient
	errs chan error
}

func (f flakyLogin) Watch(ctx context.Context, opts ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	select {
	case err := <-f.errs:
		return nil, err
	default:
		return f.WatchClient.Watch(ctx, opts...)
	}
}

func TestAPassingFailureToLogInEndsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		passing := []error{
			rpctypes.ErrTimeout, rpctypes.ErrNoLeader, rpctypes.ErrLeaderChanged, rpctypes.ErrTooManyRequests,
			rpctypes.ErrInvalidAuthToken, rpctypes.ErrAuthOldRevision, context.DeadlineExceeded,
			status.Error(codes.Unknown, "raft proposal dropped"),
		}
		login := flakyLogin{errs: make(chan error, len(passing))}
		login.WatchClient = adapter.WatchServerToWatchClient(script{run: func(s *scene) error {
			s.send(event(s.accept().GetWatchId(), 2))
			return s.idle()
		}})
		for _, err := range passing {
			login.errs <- err
		}
		w := watchstream.NewFromWatchClient(login, watchstream.WithStallTimeout(0))
		defer func() { require.NoError(t, w.Close()) }()
		expect(t, w.Watch(t.Context(), "/k"), 2)
	})
}

// slowLogin takes its time to open a stream, and never opens the first.
type slowLogin struct {
	pb.WatchClient
	tries *atomic.Int64
}

func (s slowLogin) Watch(ctx context.Context, opts ...grpc.CallOption) (pb.Watch_WatchClient, error) {
	var done <-chan time.Time
	if s.tries.Add(1) > 1 {
		done = time.After(time.Minute)
	}
	select {
	case <-done:
		return s.WatchClient.Watch(ctx, opts...)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func TestALoginThatHangsIsGivenUpAndASlowOneGivenTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := watchstream.NewFromWatchClient(slowLogin{adapter.WatchServerToWatchClient(script{run: (*scene).idle}), new(atomic.Int64)})
		defer func() { require.NoError(t, w.Close()) }()
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
		defer cancel()
		require.True(t, next(t, w.Watch(ctx, "/k", clientv3.WithCreatedNotify())).Created)
	})
}

func TestASilentStreamIsReplacedUnlessChecksAreOff(t *testing.T) {
	for name, opts := range map[string][]watchstream.Option{"on": nil, "off": {watchstream.WithStallTimeout(0)}} {
		synctest.Test(t, func(t *testing.T) {
			var streams atomic.Int64
			w := scripted(t, func(s *scene) error {
				if streams.Add(1) > 1 {
					return s.idle()
				}
				s.accept()
				<-s.Context().Done()
				return nil
			}, opts...)
			w.Watch(t.Context(), "/k")
			time.Sleep(15 * time.Second)
			require.Equal(t, name == "on", w.Stats().Reconnects == 1)
			time.Sleep(time.Hour)
			require.LessOrEqual(t, w.Stats().Reconnects, uint64(1))
		})
	}
}

func TestABlockedStateHandlerDelaysNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var streams atomic.Int64
		states := make(chan watchstream.State)
		w := scripted(t, func(s *scene) error {
			n := streams.Add(1)
			s.send(event(s.accept().GetWatchId(), n+1))
			if n == 1 {
				return status.Error(codes.Unavailable, "try again")
			}
			return s.idle()
		}, watchstream.WithStateHandler(func(c watchstream.StateChange) { states <- c.State }))
		expect(t, w.Watch(t.Context(), "/k"), 2, 3)
		for _, want := range []watchstream.State{watchstream.Connected, watchstream.Reconnecting, watchstream.Connected} {
			require.Equal(t, want, <-states)
		}
	})
}

func TestAStateHandlerMayCloseTheWatcher(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var w *watchstream.Watcher
		closed := make(chan error)
		w = scripted(t, (*scene).idle, watchstream.WithStateHandler(func(watchstream.StateChange) { closed <- w.Close() }))
		expectClosed(t, w.Watch(t.Context(), "/k"))
		require.NoError(t, <-closed)
	})
}

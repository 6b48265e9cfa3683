package check

import (
	"context"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/watchstream/etcdwatch/embedtest"
)

// A tamper edits a watch's responses, as no real member can be made to. It reports whether to pass resp on.
type tamper func(request *pb.WatchCreateRequest, resp *pb.WatchResponse) bool

type tamperedStream struct {
	grpc.ClientStream
	edit    tamper
	request *pb.WatchCreateRequest
	created chan struct{}
}

func (s *tamperedStream) SendMsg(m any) error {
	if request := m.(*pb.WatchRequest).GetCreateRequest(); request != nil {
		s.request = request
		close(s.created)
	}
	return s.ClientStream.SendMsg(m)
}

func (s *tamperedStream) RecvMsg(m any) error {
	<-s.created
	for {
		if err := s.ClientStream.RecvMsg(m); err != nil || s.edit(s.request, m.(*pb.WatchResponse)) {
			return err
		}
	}
}

func (edit tamper) intercept(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, conn, method, opts...)
	return &tamperedStream{ClientStream: stream, edit: edit, created: make(chan struct{})}, err
}

// onWrite replaces the live event of the write with that number.
func onWrite(number string, replace func(*mvccpb.Event) []*mvccpb.Event) tamper {
	return func(request *pb.WatchCreateRequest, resp *pb.WatchResponse) bool {
		i := slices.IndexFunc(resp.Events, func(ev *mvccpb.Event) bool { return strings.HasSuffix(string(ev.Kv.Key), "/"+number+".1") })
		if i < 0 || request.StartRevision != 0 {
			return true
		}
		resp.Events = slices.Replace(resp.Events, i, i+1, replace(resp.Events[i])...)
		return len(resp.Events) > 0
	}
}

func isProgress(resp *pb.WatchResponse) bool { return !resp.Created && len(resp.Events) == 0 }

func TestAnEndpointThatMishandlesWatchesIsFoundOut(t *testing.T) {
	drop := func(*mvccpb.Event) []*mvccpb.Event { return nil }
	repeat := func(ev *mvccpb.Event) []*mvccpb.Event { return []*mvccpb.Event{ev, ev} }
	cases := []struct {
		outcome, says string
		edit          tamper
	}{
		{"withholds", "did not open a watch", func(*pb.WatchCreateRequest, *pb.WatchResponse) bool { return false }},
		{"withholds", "did not deliver the events", onWrite("5", drop)},
		{"wrong_events", "was due", onWrite("2", drop)},
		{"wrong_events", "twice", onWrite("2", repeat)},
		{"wrong_events", "differs", onWrite("2", func(ev *mvccpb.Event) []*mvccpb.Event {
			ev.Kv.Value = nil
			return []*mvccpb.Event{ev}
		})},
		{"wrong_events", "twice", onWrite("5", repeat)},
		{"wrong_events", "a watch from a past revision", func(request *pb.WatchCreateRequest, resp *pb.WatchResponse) bool {
			if request.StartRevision > 0 {
				slices.Reverse(resp.Events)
			}
			return true
		}},
		{"no_history", "past revision", func(request *pb.WatchCreateRequest, resp *pb.WatchResponse) bool {
			return request.StartRevision <= 0 || resp.Created
		}},
		{"no_progress", "progress request", func(_ *pb.WatchCreateRequest, resp *pb.WatchResponse) bool { return !isProgress(resp) }},
		{"wrong_events", "told of progress", func(_ *pb.WatchCreateRequest, resp *pb.WatchResponse) bool {
			if isProgress(resp) {
				resp.Header.Revision = 1
			}
			return true
		}},
		{"pass", "compacted during the check", func(request *pb.WatchCreateRequest, resp *pb.WatchResponse) bool {
			if request.StartRevision > 0 && !resp.Created {
				resp.Events, resp.Canceled, resp.CompactRevision = nil, true, request.StartRevision+1
			}
			return true
		}},
		{"pass", "progress cannot be trusted", func(request *pb.WatchCreateRequest, resp *pb.WatchResponse) bool {
			if request.StartRevision < 0 {
				resp.CancelReason = "mvcc: watcher range is empty"
			}
			return true
		}},
	}
	synctest.Test(t, func(t *testing.T) {
		cluster := embedtest.Start(t)
		for _, tc := range cases {
			c := newChecker(cluster.Endpoints()...)
			c.DialOptions = append(c.DialOptions, grpc.WithChainStreamInterceptor(tc.edit.intercept))
			row := run(t, c, tc.outcome).Endpoints[0]
			require.Contains(t, row.Reason+strings.Join(row.Notes, " "), tc.says)
		}
	})
}

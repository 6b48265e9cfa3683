package engine_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

func TestAWatchFromTheFirstRevisionCanMove(t *testing.T) {
	for _, rev := range []int64{2, 1} {
		r := newRig(t)
		r.subscribe(wire.Spec{Key: "k"}, rev)
		r.streams[0].connectOld()
		r.serve()
		r.streams[0].Advise(route.Advice{Move: true, Trouble: errors.New("dead")})
		r.work()
		require.Len(t, r.streams, 2, "rev %d", rev)
	}
}

func TestASourceCreatedWithoutARevisionDoesNotReplaceAnotherAtOnce(t *testing.T) {
	r := newRig(t)
	w := r.subscribe(wire.Spec{Key: "k"}, 50)
	open := func(s *rigStream) {
		for id := int64(1); id <= 2; id++ {
			s.Take(nil)
			s.Receive(&pb.WatchResponse{Header: &pb.ResponseHeader{}, Created: true, WatchId: id})
		}
	}
	open(r.streams[0])
	r.streams[0].Advise(route.Advice{Move: true, Trouble: errors.New("pause")})
	open(r.streams[1])
	r.streams[1].Receive(&pb.WatchResponse{Header: &pb.ResponseHeader{}, WatchId: 2, Canceled: true, CompactRevision: 90})
	require.Nil(t, w.ending)
}

func TestTimeOnAStalledStreamProvesNoSource(t *testing.T) {
	r := newRig(t)
	w := r.subscribe(wire.Spec{Key: "k"}, 0)
	old := r.streams[0]
	old.connectOld()
	r.serve()
	r.revision = 200
	old.Advise(route.Advice{Move: true, Trouble: errors.New("pause")})
	s := r.streams[1]
	s.connectOld()
	s.serve()
	old.Advise(route.Advice{})
	s.Advise(route.Advice{Trouble: errors.New("pause")})
	for range 11 {
		s.Tick(time.Second)
	}
	s.send(&pb.WatchResponse{WatchId: s.ids["k"], Canceled: true, CompactRevision: 150})
	require.Nil(t, w.ending)
}

func TestASyncedWatchJoinsABusySharedPrefix(t *testing.T) {
	r := newRig(t)
	r.config.SharedPrefixes = []wire.Spec{{Key: "a", End: "b"}}
	r.subscribe(wire.Spec{Key: "a1"}, 95)
	r.serve()
	s := r.streams[0]
	creates := 0
	for range 100 {
		s.Tick(100 * time.Millisecond)
		asked := false
		for _, q := range s.serve() {
			asked = asked || q.Kind == wire.Progress
		}
		if asked {
			s.progress()
		}
		for _, q := range s.serve() {
			if q.Kind == wire.Create {
				creates++
			}
		}
		if id := s.ids["a"]; s.taken[id] {
			s.send(&pb.WatchResponse{WatchId: id, Events: []*mvccpb.Event{r.write("a2")}})
		}
	}
	require.Less(t, creates, 5)
}

func TestAFeedThatHasCaughtUpDoesNotWaitForCallersWhoGetTheirProgress(t *testing.T) {
	r := newRig(t)
	r.watch("idle")
	r.subscribe(wire.Spec{Key: "late"}, rigStart/2)
	r.serve()
	live, catchUp := r.streams[0], r.streams[1]

	r.RequestProgress(nil) // as they may without a pause
	r.serve()
	catchUp.progress()
	r.serve()
	require.Contains(t, live.ids, "late")
}

func TestAFeedThatHasCaughtUpWaitsWhileTheLiveStreamKeepsCallersWaiting(t *testing.T) {
	r := newRig(t)
	r.watch("idle")
	r.subscribe(wire.Spec{Key: "recent"}, rigStart-1)
	r.subscribe(wire.Spec{Key: "late"}, rigStart/2)
	r.serve()
	live, catchUp := r.streams[0], r.streams[1]

	r.RequestProgress(nil)
	r.serve()
	catchUp.progress()
	r.serve()
	require.NotContains(t, live.ids, "late", "etcd would drop the caller's next request too")

	live.progress()
	r.serve()
	catchUp.Tick(time.Second)
	r.serve()
	catchUp.progress()
	r.serve()
	require.Contains(t, live.ids, "late")
}

func TestADroppedRequestForProgressIsRepeatedOnceTheLastSourceIsSynced(t *testing.T) {
	r := newRig(t)
	r.subscribe(wire.Spec{Key: "recent"}, rigStart-1)
	r.serve()
	s, request := r.streams[0], wire.Request{Kind: wire.Progress}
	r.RequestProgress(nil)
	require.Contains(t, s.serve(), request)

	s.send(&pb.WatchResponse{WatchId: s.ids["recent"], Events: []*mvccpb.Event{r.write("recent")}})
	require.Equal(t, []wire.Request{request}, s.serve(), "with no tick")
	s.send(&pb.WatchResponse{WatchId: s.ids["recent"], Events: []*mvccpb.Event{r.write("recent")}})
	require.Empty(t, s.serve())
}

func TestAStreamThatBringsEventsIsNotGivenUp(t *testing.T) {
	r := newRig(t)
	r.watch("k")
	old := r.streams[0]
	old.Advise(route.Advice{Move: true, Trouble: errors.New("behind")})
	r.revision++
	r.serve()
	s := r.streams[1]
	s.send(&pb.WatchResponse{WatchId: s.ids["k"], Canceled: true, CompactRevision: 2 * rigStart})
	wait := func(seconds int) {
		for range seconds {
			old.Tick(time.Second)
		}
	}

	wait(50)
	old.send(&pb.WatchResponse{WatchId: old.ids["k"], Events: []*mvccpb.Event{r.write("k")}})
	wait(50)
	require.False(t, old.stopped, "failover may take seconds to see that a member has recovered")
	wait(11)
	require.True(t, old.stopped)
}

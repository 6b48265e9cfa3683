package engine_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

const crowd = 10 * rigSlice

// longestStep makes a call and then finishes its jobs. It returns the most by which count moved while the
// mutex would have been held, and how far it moved in all.
func (r *rig) longestStep(count *int, call func()) (longest, total int) {
	for more := true; more; {
		before := *count
		if call != nil {
			call()
			call = nil
		} else {
			more = r.config.Jobs.Work()
		}
		moved := max(*count-before, before-*count)
		longest, total = max(longest, moved), total+moved
	}
	return longest, total
}

func (r *rig) subscribeTwins() (twins []*rigSink) {
	for range crowd {
		twins = append(twins, r.subscribe(wire.Spec{Key: "k", ProgressNotify: true}, 0))
	}
	return twins
}

func TestManyTwinsAreOpenedASliceAtATime(t *testing.T) {
	r := newRig(t)
	r.subscribeTwins()
	s := r.streams[0]
	s.answer(s.Take(nil)[0])
	create := s.Take(nil)[0]
	longest, total := r.longestStep(&r.sinkCalls, func() { s.answer(create) })
	require.Equal(t, crowd, total)
	require.LessOrEqual(t, longest, rigSlice)
}

func TestManyTwinsAreToldASliceAtATime(t *testing.T) {
	for name, call := range map[string]func(*rig, *rigStream){
		"an event":           func(r *rig, s *rigStream) { s.deliver(r.write("k")) },
		"periodic progress":  func(_ *rig, s *rigStream) { s.send(&pb.WatchResponse{WatchId: s.ids["k"]}) },
		"requested progress": func(r *rig, s *rigStream) { r.RequestProgress(nil); r.serve(); s.progress() },
		"a cancel":           func(_ *rig, s *rigStream) { s.send(&pb.WatchResponse{WatchId: s.ids["k"], Canceled: true}) },
		"a compaction": func(r *rig, s *rigStream) {
			r.revision += 10
			s.send(&pb.WatchResponse{WatchId: s.ids["k"], Canceled: true, CompactRevision: r.revision})
		},
		"a failure": func(_ *rig, s *rigStream) { s.Fail(errors.New("broken")) },
		"another cluster": func(_ *rig, s *rigStream) {
			s.Receive(&pb.WatchResponse{Header: &pb.ResponseHeader{ClusterId: 2, Revision: 1}})
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.subscribeTwins()
			r.serve()
			longest, total := r.longestStep(&r.sinkCalls, func() { call(r, r.streams[0]) })
			require.Equal(t, crowd, total)
			require.LessOrEqual(t, longest, rigSlice)
		})
	}
}

func TestManySourcesAreGivenUpASliceAtATime(t *testing.T) {
	for name, call := range map[string]func(*rigStream){
		"a disconnect": func(s *rigStream) { s.Disconnect() },
		"a failure":    func(s *rigStream) { s.Fail(errors.New("broken")) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			for i := range crowd {
				r.watch(fmt.Sprint("k", i))
			}
			longest, total := r.longestStep(&r.config.Counters.Watchers, func() { call(r.streams[0]) })
			require.Equal(t, crowd, total)
			require.LessOrEqual(t, longest, rigSlice)
		})
	}
}

func TestAnEventForOneWatchOvertakesAnEventForMany(t *testing.T) {
	r := newRig(t)
	twins, lone := r.subscribeTwins(), r.watch("lone")
	r.streams[0].deliver(r.write("k"))
	r.streams[0].deliver(r.write("lone"))
	require.Equal(t, []int64{r.revision}, lone.got)
	require.Empty(t, twins[crowd-1].got)
}

func TestEventsThatWaitForManyTwinsAreCombinedIntoOneBatch(t *testing.T) {
	r := newRig(t)
	twins := r.subscribeTwins()
	r.serve()
	for range 20 {
		r.streams[0].deliver(r.write("k"))
	}
	r.work()
	for _, twin := range twins {
		require.Equal(t, revisions(rigStart+1, r.revision), twin.got)
		require.Equal(t, 2, twin.batches)
	}
}

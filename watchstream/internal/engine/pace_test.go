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

// longestStretch runs pass, and returns the most by which count moved between two rests, and
// how far it moved in all.
func (r *rig) longestStretch(count *int, pass func()) (longest, total int) {
	last := *count
	r.config.Rest = func() {
		moved := max(*count-last, last-*count)
		longest, total, last = max(longest, moved), total+moved, *count
	}
	pass()
	r.config.Rest()
	return longest, total
}

func (r *rig) subscribeTwins() {
	for range crowd {
		r.subscribe(wire.Spec{Key: "k", ProgressNotify: true}, 0)
	}
}

func TestOpeningManyTwinsRestsAfterEachSlice(t *testing.T) {
	r := newRig(t)
	r.subscribeTwins()
	longest, total := r.longestStretch(&r.sinkCalls, r.serve)
	require.Equal(t, crowd, total)
	require.LessOrEqual(t, longest, rigSlice)
}

func TestAPassOverManyTwinsRestsAfterEachSlice(t *testing.T) {
	for name, pass := range map[string]func(*rig, *rigStream){
		"an event":           func(r *rig, s *rigStream) { s.deliver(r.write("k")) },
		"periodic progress":  func(_ *rig, s *rigStream) { s.send(&pb.WatchResponse{WatchId: s.ids["k"]}) },
		"requested progress": func(r *rig, s *rigStream) { r.RequestProgress(); r.serve(); s.progress() },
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
			longest, total := r.longestStretch(&r.sinkCalls, func() { pass(r, r.streams[0]) })
			require.Equal(t, crowd, total)
			require.LessOrEqual(t, longest, rigSlice)
		})
	}
}

func TestHandingOverManyTwinsRestsAfterEachSlice(t *testing.T) {
	r := newRig(t)
	r.subscribeTwins()
	r.serve()
	r.streams[0].HandOver()
	r.serve()
	r.streams[1].deliver(r.write("k")) // which each twin is given as it moves
	longest, total := r.longestStretch(&r.sinkCalls, func() {
		r.revision--
		r.streams[0].progress()
	})
	require.Equal(t, crowd, total)
	require.LessOrEqual(t, longest, rigSlice)
}

func TestAPassOverManyFeedsRestsAfterEachSlice(t *testing.T) {
	for name, pass := range map[string]func(*rigStream){
		"a disconnect": func(s *rigStream) { s.Disconnect() },
		"a failure":    func(s *rigStream) { s.Fail(errors.New("broken")) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			for i := range crowd {
				r.watch(fmt.Sprint("k", i))
			}
			longest, total := r.longestStretch(&r.config.Counters.Feeds, func() { pass(r.streams[0]) })
			require.Equal(t, crowd, total)
			require.LessOrEqual(t, longest, rigSlice)
		})
	}
}

package engine_test

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

func TestTheIDOfAPausedWatchIsSweptUntilThatBringsNothing(t *testing.T) {
	r := newRig(t)
	r.watch("keeps the stream")
	slow := r.watch("k")
	s := r.streams[0]
	id := s.ids["k"]
	slow.full = true
	s.deliver(r.write("k"))
	slow.full = false
	cancel := wire.Request{Kind: wire.Cancel, ID: id}
	require.Equal(t, []wire.Request{cancel}, s.Take(nil))
	s.answer(cancel)

	sweep := wire.Request{Kind: wire.Create, ID: id, Spec: wire.Spec{Key: "k"}, Start: math.MaxInt64}
	for _, setAside := range [][]*pb.WatchResponse{{s.response(r.write("k"))}, nil} {
		require.Equal(t, []wire.Request{sweep, cancel}, s.Take(nil))
		s.answer(sweep)
		for _, response := range setAside {
			s.Receive(response)
		}
		s.answer(cancel)
	}
	require.Empty(t, s.Take(nil))
	require.Empty(t, slow.got, "what a sweep brings would skip the event that was refused")
}

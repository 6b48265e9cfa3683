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
	// serveOne answers the only request that the stream has, which must be of that kind and for id.
	serveOne := func(kind wire.Kind) wire.Request {
		requests := s.Take(nil)
		require.Len(t, requests, 1)
		require.Equal(t, kind, requests[0].Kind)
		require.Equal(t, id, requests[0].ID)
		s.answer(requests[0])
		return requests[0]
	}
	slow.full = true
	s.deliver(r.write("k"))
	slow.full = false
	serveOne(wire.Cancel)

	for _, setAside := range [][]*pb.WatchResponse{{s.response(r.write("k"))}, nil} {
		require.Equal(t, int64(math.MaxInt64), serveOne(wire.Create).Start)
		for _, response := range setAside {
			s.Receive(response)
		}
		serveOne(wire.Cancel)
	}
	require.Empty(t, s.Take(nil))
	require.Empty(t, slow.got, "what a sweep brings would skip the event that was refused")
}

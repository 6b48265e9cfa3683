package engine_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

func TestOldEtcdIsAskedAgainIfAnotherStreamsAnswerWasAhead(t *testing.T) {
	r := newRig(t)
	r.subscribe(wire.Spec{Key: "k"}, 0)
	live := r.streams[0]
	live.connectOld()
	r.serve()
	r.subscribe(wire.Spec{Key: "quiet"}, 5)
	c := r.streams[1]
	c.connectOld()
	r.serve()
	before := r.sinkCalls
	r.RequestProgress(nil)
	r.serve()
	r.revision = 101
	c.progress()
	r.revision = 100
	live.progress()
	r.revision = 101
	live.Tick(time.Second)
	require.Contains(t, live.serve(), wire.Request{Kind: wire.Progress})
	live.progress()
	require.Equal(t, 2, r.sinkCalls-before)
}

func TestOldEtcdGivesAWatchWithTwoSourcesOneNotice(t *testing.T) {
	r := newRig(t)
	r.config.Standby = true
	r.subscribe(wire.Spec{Key: "k"}, 0)
	r.streams[0].connectOld()
	r.serve()
	r.streams[0].Advise(route.Advice{Spare: true})
	r.streams[1].connectOld()
	r.serve()
	before := r.sinkCalls
	r.RequestProgress(nil)
	r.serve()
	r.streams[0].progress()
	r.streams[1].progress()
	require.Equal(t, 1, r.sinkCalls-before)
}

func TestOldEtcdIsAskedForProgressThatWasRequestedDuringAReconnect(t *testing.T) {
	r := newRig(t)
	r.subscribe(wire.Spec{Key: "k"}, 0)
	r.streams[0].connectOld()
	r.serve()
	r.streams[0].Disconnect()
	r.RequestProgress(nil)
	s := r.streams[1]
	s.connectOld()
	s.serve()
	s.Tick(time.Second)
	asked := false
	for _, q := range s.serve() {
		asked = asked || q.Kind == wire.Progress
	}
	require.True(t, asked)
}

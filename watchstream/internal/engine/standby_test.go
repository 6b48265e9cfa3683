package engine_test

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/route"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

func TestAStandbyThatFailsEndsNoWatchThatIsBeingResumed(t *testing.T) {
	r := newRig(t)
	r.config.Standby = true
	w := r.watch("k")
	r.streams[0].Disconnect()
	live := r.streams[1]
	live.answer(live.Take(nil)[0])
	live.Take(nil) // the create is in flight
	live.Advise(route.Advice{Spare: true})
	r.streams[2].Fail(errors.New("standby: no leader"))
	r.work()
	require.Nil(t, w.ending)
}

func TestAStandbyThatLagsOpensNoWatchInThePast(t *testing.T) {
	r := newRig(t)
	r.config.Standby = true
	r.watch("other")
	live := r.streams[0]
	live.Advise(route.Advice{Spare: true})
	r.serve()
	standby := r.streams[1]
	r.write("k") // 101
	live.deliver(r.write("other"))
	r.subscribe(wire.Spec{Key: "k"}, 0)
	r.revision = 100
	standby.serve()
	r.revision = 102
	for _, q := range live.serve() {
		require.Zero(t, q.Start, "it fetches a write from before the call")
	}
}

func TestAnIdleLiveStreamGetsNoStandby(t *testing.T) {
	r := newRig(t)
	r.config.Standby = true
	r.subscribe(wire.Spec{Key: "quiet"}, 5)
	r.streams[0].connectOld()
	r.serve()
	w := r.subscribe(wire.Spec{Key: "k"}, 0)
	r.Cancel(&r.subscribe(wire.Spec{Key: "x"}, 0).sub)
	r.serve()
	r.Cancel(&w.sub)
	for range 600 {
		for _, s := range r.streams[1:] {
			s.Tick(time.Second)
			s.Advise(route.Advice{Spare: true})
		}
		r.serve()
	}
	require.Less(t, len(r.streams), 6)
}

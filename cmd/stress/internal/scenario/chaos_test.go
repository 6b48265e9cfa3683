package scenario

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/cmd/stress/internal/result"
)

func TestARestartThatNeverEndsIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stuck := make(chan struct{})
		defer close(stuck)
		restart := injury{name: "restart", inflict: func(node) {}, cure: func(context.Context, node) error {
			<-stuck
			return nil
		}}
		run := conductOnOneMember(t, result.Parameters{}, func(r *rig) error {
			require.NoError(t, r.connect(nil))
			t.Cleanup(func() { require.NoError(t, r.subject.Close()) })
			return r.suffer(restart, node{}, func() error { return nil })
		})
		require.Equal(t, result.Error, run.Verdict)
		require.Contains(t, run.Reason, "the restart did not end within 1m0s")
	})
}

func TestOnlyALongFaultThatTheClientSatOutIsASilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate := make(chan struct{}, 1) // full while the survivor is to be silent
		f := &flawed{forward: func(_ int, resp clientv3.WatchResponse) []clientv3.WatchResponse {
			gate <- struct{}{}
			<-gate
			return []clientv3.WatchResponse{resp}
		}}
		run := conductOnOneMember(t, result.Parameters{}, func(r *rig) error {
			f.install(t, r)
			require.NoError(t, r.startProbes())
			r.faulty.Store(true)
			defer r.faulty.Store(false)
			long := r.Parameters.HangTimeout.Duration()
			for _, c := range []struct {
				label  string
				length time.Duration
				heals  bool
			}{{"short", long / 10, false}, {"healed", long, true}, {"sat out", long, false}} {
				gate <- struct{}{}
				open, end := sync.OnceFunc(func() { <-gate }), r.record.now()+c.length+long/10
				err := r.endure(c.label, end, func(until time.Duration) error {
					if c.heals && until == end {
						open()
					}
					return r.holdUntil("", 0, until, end)
				})
				open()
				require.NoError(t, err)
			}
			return nil
		})
		require.Equal(t, result.Pass, run.Verdict, run.Reason)
		require.Len(t, run.Silences, 1)
		require.Equal(t, "sat out", run.Silences[0].Fault)
	})
}

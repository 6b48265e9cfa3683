package merge_test

// These tests script their sources inside a synctest bubble, which fails a test
// that deadlocks or leaves a goroutine, and can wait until everything is blocked.

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream/merge"
)

// script is a source whose channel the test fills.
type script struct {
	responses chan clientv3.WatchResponse
	ctx       context.Context
}

// newScript returns a script with revisions 1 to n ready to be read.
func newScript(n int) *script {
	s := &script{responses: make(chan clientv3.WatchResponse, n+1)}
	for i := range n {
		s.responses <- clientv3.WatchResponse{Events: []*clientv3.Event{{Kv: &mvccpb.KeyValue{ModRevision: int64(i + 1)}}}}
	}
	return s
}

func (s *script) named(name string) merge.Source {
	return merge.Source{Name: name, Open: func(ctx context.Context) clientv3.WatchChan {
		s.ctx = ctx
		return s.responses
	}}
}

func start(t *testing.T, sources ...merge.Source) *merge.Merger {
	t.Helper()
	m, err := merge.New(t.Context(), sources...)
	require.NoError(t, err)
	t.Cleanup(m.Stop)
	return m
}

func requireClosed(t *testing.T, m *merge.Merger) {
	t.Helper()
	select {
	case item, ok := <-m.Items():
		require.False(t, ok, "got an item of %q with error %v", item.Source, item.Err)
	default:
		require.Fail(t, "the channel is still open")
	}
}

// Karmada's multiplexer hung here: its sender held the lock that Stop needed.
func TestStopDoesNotWaitForAConsumerThatHasLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := newScript(3), newScript(3)
		m := start(t, a.named("a"), b.named("b"))
		<-m.Items()
		synctest.Wait() // Both sources are now blocked in a send.

		m.Stop()

		requireClosed(t, m)
		require.Error(t, a.ctx.Err())
		require.Error(t, b.ctx.Err())
	})
}

func TestStopIsIdempotentAndSafeFromManyGoroutines(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := start(t, newScript(1000).named("a"), newScript(1000).named("b"))
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				for range m.Items() {
					m.Stop()
				}
			})
			wg.Go(m.Stop)
		}
		wg.Wait()
		requireClosed(t, m)
	})
}

func TestStopIsSafeFromASourcesOwnOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		self := make(chan *merge.Merger, 1)
		m := start(t, merge.Source{Name: "a", Open: func(context.Context) clientv3.WatchChan {
			(<-self).Stop()
			return nil
		}})
		self <- m
		<-m.Opened()
		requireClosed(t, m)
	})
}

func TestStopWaitsForASourceThatIsStillOpening(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const cleanUp = 300 * time.Millisecond
		m := start(t, merge.Source{Name: "a", Open: func(ctx context.Context) clientv3.WatchChan {
			<-ctx.Done()
			time.Sleep(cleanUp)
			return nil
		}})
		began := time.Now()
		m.Stop()
		waited := time.Since(began)
		<-m.Opened()
		require.Equal(t, cleanUp, waited)
	})
}

func TestAnOpenThatIgnoresItsContextHoldsUpStopForOneSecondInAll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		defer close(release)
		deaf := func(context.Context) clientv3.WatchChan {
			<-release
			return nil
		}
		m := start(t, merge.Source{Name: "a", Open: deaf}, merge.Source{Name: "b", Open: deaf})
		began := time.Now()
		go m.Stop()
		synctest.Wait()
		requireClosed(t, m)
		m.Stop()
		m.Stop()
		require.Equal(t, time.Second, time.Since(began))
	})
}

func TestEndingTheContextStopsWithoutReportingSourcesAsEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for range 100 {
			ctx, cancel := context.WithCancel(t.Context())
			s := newScript(1)
			m, err := merge.New(ctx, s.named("a"))
			require.NoError(t, err)
			synctest.Wait()
			<-m.Items()
			// The sender wakes to find both its context ended and its watch closed.
			cancel()
			close(s.responses)
			_, ok := <-m.Items()
			require.False(t, ok)
		}
	})
}

func TestEachSourceKeepsItsOrderAndEndsOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sources []merge.Source
		want := map[string]int64{}
		for i := range 5 {
			s := newScript(100 * i)
			close(s.responses)
			sources = append(sources, s.named(fmt.Sprint(i)))
			want[fmt.Sprint(i)] = int64(100 * i)
		}
		last, endedAt := map[string]int64{}, map[string]int64{}
		for item := range start(t, sources...).Items() {
			require.NotContains(t, endedAt, item.Source)
			if item.Err != nil {
				require.ErrorIs(t, item.Err, merge.ErrSourceClosed)
				endedAt[item.Source] = last[item.Source]
				continue
			}
			last[item.Source]++
			require.Equal(t, last[item.Source], item.Response.Events[0].Kv.ModRevision)
		}
		require.Equal(t, want, endedAt)
	})
}

func TestABusySourceStarvesNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		quiet := newScript(0)
		m := start(t, newScript(1000).named("busy 1"), newScript(1000).named("busy 2"), quiet.named("quiet"))
		for range 10 {
			quiet.responses <- clientv3.WatchResponse{}
			var turns []string
			for range 3 {
				synctest.Wait()
				turns = append(turns, (<-m.Items()).Source)
			}
			require.ElementsMatch(t, []string{"busy 1", "busy 2", "quiet"}, turns)
		}
	})
}

func TestASourcesErrorReachesTheConsumerAndEndsOnlyThatSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		failing, healthy := newScript(0), newScript(0)
		m := start(t, failing.named("failing"), healthy.named("healthy"))
		failing.responses <- clientv3.WatchResponse{Canceled: true, CompactRevision: 7}
		close(failing.responses)

		item := <-m.Items()
		require.Equal(t, "failing", item.Source)
		require.Equal(t, rpctypes.ErrCompacted, item.Err)
		require.EqualValues(t, 7, item.Response.CompactRevision)
		synctest.Wait()
		require.Error(t, failing.ctx.Err())

		healthy.responses <- clientv3.WatchResponse{}
		require.Equal(t, merge.Item{Source: "healthy"}, <-m.Items())
	})
}

func TestASourceThatIsSlowToOpenDelaysNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		release := make(chan struct{})
		m := start(t, merge.Source{Name: "slow", Open: func(context.Context) clientv3.WatchChan {
			<-release
			return nil
		}}, newScript(1).named("quick"))

		require.Equal(t, "quick", (<-m.Items()).Source)
		synctest.Wait()
		select {
		case <-m.Opened():
			require.Fail(t, "Opened came before every source was open")
		default:
		}
		close(release)
		<-m.Opened()
		require.ErrorContains(t, (<-m.Items()).Err, "nil channel")
	})
}

func TestNewNamesWhatIsWrongWithItsSources(t *testing.T) {
	s := newScript(0)
	for want, sources := range map[string][]merge.Source{
		"no sources":                   nil,
		"source 1 has no name":         {s.named("a"), s.named("")},
		`two sources are named "a"`:    {s.named("a"), s.named("a")},
		`source "a" has a nil Watcher`: {merge.Watch("a", nil, "k")},
		`source "b" has a nil Watcher`: {merge.Watch("b", (*clientv3.Client)(nil), "k")},
	} {
		_, err := merge.New(t.Context(), sources...)
		require.ErrorContains(t, err, want)
	}
}

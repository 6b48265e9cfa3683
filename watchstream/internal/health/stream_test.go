package health

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// streamOnA adds a healthy stream on the member "a", whose status the test may change.
func (b *bench) streamOnA() *Stream {
	s := &Stream{Status: Status{Session: 1, Member: "a", Open: true, Dialect: wire.Etcd, Head: 10, History: History{1, 10}}}
	b.Add(s)
	return s
}

// count returns how often s has been given the order.
func (b *bench) count(s *Stream, a Action) (n int) {
	for _, o := range b.orders {
		if o.Stream == s && o.Action == a {
			n++
		}
	}
	return n
}

func TestALargeStreamIsRefreshedLessOften(t *testing.T) {
	b := newBench("a")
	b.Refresh = 5 * time.Second
	small, large := b.streamOnA(), b.streamOnA()
	large.Feeds = 3 * feedsPerRefresh
	b.run(40 * b.Refresh)
	require.InDelta(t, 40, b.count(small, Refresh), 2)
	require.InDelta(t, 10, b.count(large, Refresh), 1)
}

// Its callers have asked to be told, and the member does that by ending it.
func TestAStreamThatRequiresALeaderStaysOnAMemberThatHasNone(t *testing.T) {
	b := newBench("a", "b")
	plain, requiring := b.streamOnA(), b.streamOnA()
	requiring.RequiresLeader = true
	b.run(timeout)
	b.answers["a"] = Answer{Outcome: NoLeader}
	b.run(5 * timeout)
	require.Equal(t, 1, b.count(plain, Move))
	require.Zero(t, b.count(requiring, Move))
	require.Zero(t, b.count(requiring, Report))
}

// A move resumes from history, which may have been compacted. A hand-over reads none.
func TestAStreamOnADrainedConnectionIsHandedOverBeforeItIsMoved(t *testing.T) {
	b := newBench("a", "b")
	s := b.streamOnA()
	b.run(timeout)
	b.Lost("a")
	b.run(timeout)
	require.Equal(t, 1, b.count(s, HandOver))
	require.Zero(t, b.count(s, Move))
	b.run(2 * timeout)
	require.Equal(t, 1, b.count(s, Move))
}

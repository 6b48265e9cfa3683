package delivery

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

func TestTheAgeIsThatOfTheOldestResponseLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 1)
		w := r.watches[0]
		for range 3 {
			r.put(1)
			pass(time.Second)
		}
		for left := 3; left >= 0; left-- {
			var u Unread
			r.locked(func() { u = w.channel.Unread() })
			age := time.Duration(left) * time.Second
			require.Equal(t, left, u.Events)
			require.Equal(t, age, u.Age)
			require.Equal(t, left > 0, u.Bytes > 0)
			require.Equal(t, age, r.Totals().Age)
			w.take(min(left, 1))
		}
	})
}

func TestANoticeOfCreationCountsAsUnread(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 1)
		r.each(func(w *testWatch) { w.channel.Created(w, wire.Header{Revision: 7}) })
		pass(time.Second)
		require.Equal(t, time.Second, r.Totals().Age)
		require.True(t, (<-r.watches[0].ch).Created)
		require.Zero(t, r.Totals().Age)
		require.Zero(t, r.Totals().Bytes)
	})
}

func TestAWatchThatIsLeftUnreadIsLoggedOncePerEpisode(t *testing.T) {
	for _, events := range []int{1, 1000} {
		synctest.Test(t, func(t *testing.T) {
			r := newRig(t, 0, 5)
			for _, w := range r.watches[1:] {
				go w.readAll()
			}
			for range 2 {
				r.put(events)
				pass(overdueAfter - time.Second)
				require.Empty(t, r.logs.All())
				pass(time.Hour)
				lines := r.logs.TakeAll()
				require.Len(t, lines, 1)
				require.Equal(t, map[string]any{
					"key": "k", "oldest-unread": overdueAfter, "unread-events": int64(events), "other-watches": int64(0),
				}, lines[0].ContextMap())

				r.watches[0].take(events)
				pass(2 * overduePeriod)
				r.locked(func() { require.Nil(t, r.overdue, "with nothing unread, nothing runs") })
			}
		})
	}
}

func TestAConsumerThatHoversAroundTheLimitIsLoggedOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 1)
		r.put(1)
		for range 10 {
			pass(overdueAfter * 2 / 3)
			r.put(1)
			pass(overdueAfter * 2 / 3)
			r.watches[0].take(1)
		}
		require.Equal(t, 1, r.logs.Len())
	})
}

func TestManyUnreadWatchesGetOneLine(t *testing.T) {
	const twins = 2000
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, twins)
		r.put(1)
		pass(10 * overdueAfter)
		require.Equal(t, 1, r.logs.Len())
		require.Equal(t, int64(twins-1), r.logs.All()[0].ContextMap()["other-watches"])
	})
}

func TestAnEndedWatchIsLoggedWithItsKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, 0, 1)
		r.put(2)
		r.each((*testWatch).end)
		pass(2 * overdueAfter)
		require.Equal(t, "ended", r.logs.All()[0].ContextMap()["key"])
	})
}

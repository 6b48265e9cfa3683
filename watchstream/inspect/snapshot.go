package inspect

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/watchstream/etcdwatch/watchstream"
	"github.com/watchstream/etcdwatch/watchstream/internal/core"
	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
)

// stuckAfter is how long a response may wait before its watch counts as stuck. Any consumer
// has one waiting now and then.
const stuckAfter = time.Second

// snapshot is all that a response shows. Its strings are printable.
type snapshot struct {
	Totals  totals   `json:"totals"`
	Members []member `json:"members"`
	Streams []stream `json:"streams"`
	Clients []client `json:"clients"`
	Watches []watch  `json:"watches"`
	Ended   []ended  `json:"ended"`
}

type totals struct {
	Watches int `json:"watches"`
	// Matching is how many watches have the prefix, listed or not, and Stuck how many of those are stuck.
	Matching       int     `json:"matching"`
	Stuck          int     `json:"stuck"`
	ServerWatches  int     `json:"server_watches"`
	Streams        int     `json:"streams"`
	Clients        int     `json:"clients"`
	BlockedClients int     `json:"blocked_clients"`
	UnwellMembers  int     `json:"unwell_members"`
	BacklogBytes   int64   `json:"backlog_bytes"`
	OldestUnread   float64 `json:"oldest_unread_seconds"`
}

type member struct {
	Endpoint  string  `json:"endpoint"`
	Health    string  `json:"health"`
	Avoided   bool    `json:"avoided"`
	Revision  int64   `json:"revision"`
	RoundTrip float64 `json:"round_trip_seconds"`
}

type stream struct {
	Member        string `json:"member"`
	State         string `json:"state"`
	Role          string `json:"role"`
	Watches       int    `json:"watches"`
	ServerWatches int    `json:"server_watches"`
	Revision      int64  `json:"revision"`
}

type watch struct {
	Key      string `json:"key"`
	RangeEnd string `json:"range_end"`
	// Kind is "key", "prefix", "from key" or "range".
	Kind          string  `json:"kind"`
	State         string  `json:"state"`
	Client        string  `json:"client"`
	Stuck         bool    `json:"stuck"`
	Member        string  `json:"member"`
	StandbyMember string  `json:"standby_member"`
	Revision      int64   `json:"revision"`
	BacklogEvents int     `json:"backlog_events"`
	BacklogBytes  int64   `json:"backlog_bytes"`
	OldestUnread  float64 `json:"oldest_unread_seconds"`
}

func takeSnapshot(ctx context.Context, w *watchstream.Watcher, q query) (snapshot, error) {
	stats, pool := w.Stats(), (*core.Watcher)(w).Pool()
	s := snapshot{Members: []member{}, Totals: totals{
		ServerWatches: stats.Feeds, BacklogBytes: stats.BacklogBytes, OldestUnread: stats.OldestUnread.Seconds(),
	}}
	for _, c := range pool.Router.(*failover.Client).Survey() {
		s.Members = append(s.Members, member{
			Endpoint: text(c.Endpoint), Health: c.Symptom.String(), Avoided: c.Avoided,
			Revision: c.Revision, RoundTrip: c.RoundTrip.Seconds(),
		})
		if c.Symptom != health.None {
			s.Totals.UnwellMembers++
		}
	}
	s.listStreams(pool.Streams(), q.limit)
	hub := (*core.Watcher)(w).Hub()
	s.listClients(hub.Clients(), q.limit)
	_, latest := hub.Endings()
	s.listEnded(latest, q)
	return s, s.listWatches(ctx, w.Watches(), q)
}

// listStreams lists first the streams that do not work, and then the largest.
func (s *snapshot) listStreams(all []engine.Summary, limit int) {
	works := func(st engine.Summary) bool { return st.Connected && !st.Stalled }
	slices.SortFunc(all, func(a, b engine.Summary) int {
		return cmp.Or(trueFirst(!works(a), !works(b)), b.Watches-a.Watches, strings.Compare(a.Role, b.Role))
	})
	s.Totals.Streams, s.Streams = len(all), []stream{}
	for _, st := range all[:min(limit, len(all))] {
		state := "connecting"
		if st.Stalled {
			state = watchstream.Stalled.String()
		} else if st.Connected {
			state = watchstream.Connected.String()
		}
		s.Streams = append(s.Streams, stream{
			Member: text(st.Addr), State: state, Role: st.Role, Watches: st.Watches, ServerWatches: st.Watchers, Revision: st.Revision,
		})
	}
}

// listWatches lists the most stuck watches. It holds no more than twice the limit at any time.
func (s *snapshot) listWatches(ctx context.Context, all iter.Seq[watchstream.WatchInfo], q query) error {
	var top []watchstream.WatchInfo
	trimmed := false
	trim := func() {
		slices.SortFunc(top, mostStuckFirst)
		top, trimmed = top[:min(q.limit, len(top))], true
	}
	for info := range all {
		if err := ctx.Err(); err != nil {
			return err
		}
		if s.Totals.Watches++; !q.matches(info.Key) {
			continue
		}
		if s.Totals.Matching++; stuck(info) {
			s.Totals.Stuck++
		}
		if trimmed && mostStuckFirst(info, top[q.limit-1]) >= 0 {
			continue
		}
		if top = append(top, info); len(top) == 2*q.limit {
			trim()
		}
	}
	trim()
	s.Watches = make([]watch, len(top))
	for i, info := range top {
		s.Watches[i] = watch{
			Key: text(info.Key), RangeEnd: text(info.RangeEnd), Kind: kind(info.Key, info.RangeEnd), State: info.State.String(), Stuck: stuck(info),
			Client: text(info.Client), Member: text(info.Member), StandbyMember: text(info.StandbyMember), Revision: info.Revision,
			BacklogEvents: info.BacklogEvents, BacklogBytes: info.BacklogBytes, OldestUnread: info.OldestUnread.Seconds(),
		}
	}
	return nil
}

// stuck reports whether a watch is waiting for its consumer or for etcd.
func stuck(w watchstream.WatchInfo) bool {
	return w.OldestUnread >= stuckAfter || w.State != watchstream.Connected
}

func mostStuckFirst(a, b watchstream.WatchInfo) int {
	return cmp.Or(trueFirst(stuck(a), stuck(b)), cmp.Compare(b.OldestUnread, a.OldestUnread),
		strings.Compare(a.Key, b.Key), strings.Compare(a.RangeEnd, b.RangeEnd))
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

func kind(key, rangeEnd string) string {
	switch rangeEnd {
	case "":
		return "key"
	case "\x00":
		return "from key"
	case clientv3.GetPrefixRangeEnd(key):
		return "prefix"
	}
	return "range"
}

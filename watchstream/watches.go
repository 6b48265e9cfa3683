package watchstream

import (
	"iter"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/engine"
)

// WatchInfo describes one watch at one moment.
type WatchInfo struct {
	// Key and RangeEnd are the range as etcd has it, with any namespace. RangeEnd is
	// "" for a single key, and "\x00" for all keys from Key on.
	Key, RangeEnd string
	// State is Opening, Future, CatchingUp, Connected, Reconnecting, Stalled, Paused or Failed.
	State State
	// Member is the address of the member that serves the watch, or "" if there is none
	// or it is not known.
	Member string
	// StandbyMember is that of the second member that serves it under [WithStandby], or "" if there is none.
	StandbyMember string
	// Client names the remote client's stream that the watch is for, if it is one of package serve.
	Client string
	// Revision is how far the watch has got: every event up to it has been read or is in the
	// backlog. It is 0 while that is not known.
	Revision int64

	// BacklogEvents and BacklogBytes measure the responses that the consumer has yet to
	// take, including the one in the channel. Bytes that watches share count for each of them.
	BacklogEvents int
	BacklogBytes  int64
	// OldestUnread is how long the oldest of those responses has waited, or 0 if there is none.
	OldestUnread time.Duration
}

var stageStates = [...]State{
	engine.Opening: Opening, engine.Live: Connected, engine.CatchingUp: CatchingUp, engine.Paused: Paused,
	engine.Resuming: Reconnecting, engine.Stalled: Stalled, engine.Ended: Failed, engine.Future: Future,
}

// Watches yields every watch whose channel is still open, in no particular order. Use
// [slices.Collect] for a slice, and package inspect for a web page.
//
// It describes a few hundred watches at a time, so it holds up no delivery and needs little
// memory however many there are. The loop's body may block or call the Watcher. A watch that
// is open throughout the loop is yielded once. One that opens or ends meanwhile may be left out.
func (w *Watcher) Watches() iter.Seq[WatchInfo] {
	return func(yield func(WatchInfo) bool) {
		for st := range w.core().Watches() {
			if !yield(WatchInfo{
				Key: st.Spec.Key, RangeEnd: st.Spec.End, State: stageStates[st.Stage], Revision: st.Revision,
				Client: st.Client, Member: st.Addr, StandbyMember: st.StandbyAddr,
				BacklogEvents: st.Events, BacklogBytes: st.Bytes, OldestUnread: st.Age,
			}) {
				return
			}
		}
	}
}

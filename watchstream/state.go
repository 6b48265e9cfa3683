package watchstream

import (
	"strconv"

	"github.com/watchstream/etcdwatch/watchstream/internal/report"
)

// State is the state of a watch, or of a gRPC stream that carries watches. A [StateChange] is about a
// stream unless it is Paused or Resumed. In a [WatchInfo], a watch has the state of its stream unless
// one of its own applies.
type State int

const (
	// Connected is a stream that works, for the first time or again.
	Connected State = iota + 1
	// Reconnecting is a stream that was given up. Its watches will resume on another.
	Reconnecting
	// Stalled is a stream that is not working. If there is a better endpoint, Reconnecting follows at
	// once. If not, the Watcher keeps looking for one.
	Stalled
	// Paused is a watch that gets no more events until there is room for them.
	Paused
	// Resumed is a paused watch that goes on, because its backlog has been read or the budget has room.
	Resumed
	// Failed is a stream that has ended for good, and with it its watches.
	Failed
	// Opening is a watch that the server has yet to accept. Only [Watcher.Watches] reports it.
	Opening
	// CatchingUp is a watch that is being sent events from the past, because it began at an
	// old revision, was paused or was disconnected. Only [Watcher.Watches] reports it.
	CatchingUp
	// Future is a watch that starts at a revision which the cluster has yet to reach, and gets no
	// event until then. Only [Watcher.Watches] reports it.
	Future
)

// String returns the state's name in lower case.
func (s State) String() string {
	if s < Connected || s > Future {
		return "State(" + strconv.Itoa(int(s)) + ")"
	}
	return report.State(s).String()
}

// StateChange is given to the function set by [WithStateHandler].
type StateChange struct {
	State State
	// Endpoint is the address that the stream is or was connected to, where known.
	Endpoint string
	// Err is the cause of Reconnecting, Stalled and Failed.
	Err error
	// Key is the key, or the start of the range, of a watch that is Paused or Resumed.
	Key string
}

func publicChange(c report.Change) StateChange {
	return StateChange{State: State(c.State), Endpoint: c.Endpoint, Err: c.Err, Key: c.Key}
}

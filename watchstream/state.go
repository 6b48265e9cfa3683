package watchstream

import (
	"strconv"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/watchstream/etcdwatch/watchstream/internal/relay"
)

// State is what a stream or a watch has become.
type State int

const (
	// Connected is a stream that works, for the first time or again.
	Connected State = iota + 1
	// Reconnecting is a stream that was given up. Its watches will resume on another.
	Reconnecting
	// Stalled is a stream that is not working. Reconnecting follows at once if there
	// is a better endpoint; until there is, the Watcher keeps looking.
	Stalled
	// Paused is a watch that gets no more events until its backlog has been read.
	Paused
	// Resumed is a paused watch whose backlog has been read.
	Resumed
)

// String returns the state's name in lower case.
func (s State) String() string {
	if s < Connected || s > Resumed {
		return "State(" + strconv.Itoa(int(s)) + ")"
	}
	return [...]string{"connected", "reconnecting", "stalled", "paused", "resumed"}[s-Connected]
}

// StateChange is given to the function set by [WithStateHandler].
type StateChange struct {
	State State
	// Endpoint is the address that the stream is or was connected to, where known.
	Endpoint string
	// Err is the cause of Reconnecting and Stalled.
	Err error
	// Key is the key, or the start of the range, of a watch that is Paused or Resumed.
	Key string
}

// handlerGrace is how long Close waits for a logger or a state handler.
const handlerGrace = 250 * time.Millisecond

// reporter tells the log and the user's handler of state changes, and waits for neither.
type reporter struct {
	log     *relay.Relay[StateChange]
	handler *relay.Relay[StateChange] // nil if there is none
}

func newReporter(logger *zap.Logger, handle func(StateChange)) reporter {
	r := reporter{log: relay.New(func(c StateChange) { logChange(logger, c) })}
	if handle != nil {
		r.handler = relay.New(handle)
	}
	return r
}

// report passes c on. A routine change is not logged.
func (r reporter) report(c StateChange, routine bool) {
	if !routine {
		r.log.Post(c)
	}
	if r.handler != nil {
		r.handler.Post(c)
	}
}

func (r reporter) close() {
	r.log.Close(handlerGrace)
	if r.handler != nil {
		r.handler.Close(handlerGrace)
	}
}

func logChange(logger *zap.Logger, c StateChange) {
	level := zapcore.InfoLevel
	if c.State == Stalled || c.State == Paused {
		level = zapcore.WarnLevel
	}
	if c.State == Paused || c.State == Resumed {
		logger.Log(level, "watch "+c.State.String(), zap.String("key", c.Key))
		return
	}
	logger.Log(level, "watch stream "+c.State.String(), zap.String("endpoint", c.Endpoint), zap.Error(c.Err))
}

// Package report tells the log and the user's handler of changes of state, and waits
// for neither.
package report

import (
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// State has the values and the meanings of watchstream.State.
type State int

// The states of streams and of watches.
const (
	Connected State = iota + 1
	Reconnecting
	Stalled
	Paused
	Resumed
	Failed
	Opening
	CatchingUp
	Future
)

func (s State) String() string {
	return [...]string{"connected", "reconnecting", "stalled", "paused", "resumed", "failed", "opening", "catching up", "future revision"}[s-Connected]
}

// Change has the fields of watchstream.StateChange.
type Change struct {
	State    State
	Endpoint string
	Err      error
	Key      string
}

// handlerGrace is how long Close waits for a logger or a state handler.
const handlerGrace = 250 * time.Millisecond

// Reporter is safe for concurrent use.
type Reporter struct {
	logger  *zap.Logger
	log     *relay[func()]
	handler *relay[Change] // nil if there is none
	// denied has the prefixes that have been logged.
	denied sync.Map
}

// New returns a reporter to logger and to handle, which may be nil.
func New(logger *zap.Logger, handle func(Change)) *Reporter {
	r := &Reporter{logger: logger, log: newRelay(func(write func()) { write() })}
	if handle != nil {
		r.handler = newRelay(handle)
	}
	return r
}

// Report logs c and gives it to the handler.
func (r *Reporter) Report(c Change) {
	r.log.Post(func() { logChange(r.logger, c) })
	r.Routine(c)
}

// Routine gives the handler a change that is not worth a line in the log.
func (r *Reporter) Routine(c Change) {
	if r.handler != nil {
		r.handler.Post(c)
	}
}

// PrefixDenied logs, once for each prefix, that the user may not read all of it.
func (r *Reporter) PrefixDenied(prefix string) {
	if _, logged := r.denied.LoadOrStore(prefix, true); !logged {
		r.log.Post(func() {
			r.logger.Warn("the user may not read all of a shared prefix, so each watch under it gets its own on the server", zap.String("prefix", prefix))
		})
	}
}

// Unread logs that the watch of key has had a response waiting for that long, and that so have
// a number of other watches that get no line of their own.
func (r *Reporter) Unread(key string, age time.Duration, events, others int) {
	r.log.Post(func() {
		r.logger.Warn("watch is not being read", zap.String("key", key), zap.Duration("oldest-unread", age.Round(time.Second)),
			zap.Int("unread-events", events), zap.Int("other-watches", others))
	})
}

// MemberUnwell logs that the member at endpoint has a symptom that lasts.
func (r *Reporter) MemberUnwell(endpoint, symptom string) {
	r.log.Post(func() {
		r.logger.Warn("member is unwell", zap.String("endpoint", endpoint), zap.String("symptom", symptom))
	})
}

// MemberRecovered logs that the member at endpoint is well again.
func (r *Reporter) MemberRecovered(endpoint string) {
	r.log.Post(func() { r.logger.Info("member has recovered", zap.String("endpoint", endpoint)) })
}

// Close waits a little for what has been reported, and drops the rest.
func (r *Reporter) Close() {
	r.log.Close(handlerGrace)
	if r.handler != nil {
		r.handler.Close(handlerGrace)
	}
}

func logChange(logger *zap.Logger, c Change) {
	level := zapcore.InfoLevel
	if c.State == Stalled || c.State == Failed || c.State == Paused {
		level = zapcore.WarnLevel
	}
	if c.State == Paused || c.State == Resumed {
		logger.Log(level, "watch "+c.State.String(), zap.String("key", c.Key))
		return
	}
	logger.Log(level, "watch stream "+c.State.String(), zap.String("endpoint", c.Endpoint), zap.Error(c.Err))
}

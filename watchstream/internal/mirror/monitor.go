package mirror

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
)

// An activity is something that can keep failing while the others succeed: a
// user may be allowed to read one key of the prefix, and not to list or watch it.
type activity int

const (
	reading activity = iota // a single request
	listing
	watching
	activities
)

// A severity is the worst that has happened since the mirror was last healthy.
// Each rise is logged: a denial will not pass by itself, so it is news even
// during an outage.
type severity int

const (
	healthy severity = iota
	failing
	denied
)

// A monitor records how the mirror's dealings with etcd turn out. It logs
// when they begin to fail and when they recover, and not each retry.
type monitor struct {
	log *zap.Logger

	mu       sync.Mutex
	failures [activities]error // of the latest attempt at each
	severity severity
	// lastRead is when a read last ended, well or not.
	lastContact, lastRead time.Time
}

// heard notes that etcd has sent something other than an error.
func (m *monitor) heard() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastContact = time.Now()
}

// record notes the outcome of an attempt.
func (m *monitor) record(a activity, err error) {
	switch before, after := m.update(a, err); {
	case after > before:
		m.log.Warn("the informer is stalled, and its copy may be out of date", zap.Error(err))
	case after < before:
		m.log.Info("the informer has recovered")
	}
}

// update returns the severity before and after an attempt.
func (m *monitor) update(a activity, err error) (before, after severity) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if a == reading {
		m.lastRead = time.Now()
	}
	m.failures[a], before = err, m.severity
	switch worst := m.worst(); {
	case worst == nil:
		m.severity = healthy
	case refused(worst):
		m.severity = denied
	default:
		m.severity = max(m.severity, failing)
	}
	return before, m.severity
}

// worst prefers a refusal to any other failure. The caller holds mu.
func (m *monitor) worst() error {
	if i := slices.IndexFunc(m.failures[:], refused); i >= 0 {
		return m.failures[i]
	}
	return cmp.Or(m.failures[:]...)
}

// failure returns nil if nothing is failing.
func (m *monitor) failure() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.worst()
}

func (m *monitor) times() (lastContact, lastRead time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.lastContact, m.lastRead
}

// logRetry logs a new list or watch. During a failure, which has been logged
// already, it does so only at the debug level.
func (m *monitor) logRetry(level zapcore.Level, message string, fields ...zap.Field) {
	if m.failure() != nil {
		level = zap.DebugLevel
	}
	m.log.Log(level, message, fields...)
}

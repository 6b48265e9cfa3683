package failover

import (
	"sync"
	"time"

	"google.golang.org/grpc"
)

// Watchers of the same client, with the same stall timeout, share one monitor. So a program that makes a
// Watcher for each watch costs etcd no more checks than one that does not.
type monitorKey struct {
	conn    *grpc.ClientConn
	bare    *Client // in place of conn
	timeout time.Duration
}

var monitors = struct {
	sync.Mutex
	running map[monitorKey]*monitor
}{running: make(map[monitorKey]*monitor)}

// acquire returns the monitor for key, which runs until every acquire has had its release.
func acquire(key monitorKey, create func() *monitor) *monitor {
	monitors.Lock()
	defer monitors.Unlock()
	m := monitors.running[key]
	if m == nil {
		m = create()
		m.start()
		monitors.running[key] = m
	}
	m.users++
	return m
}

// share is acquire for a monitor that is already running.
func share(key monitorKey, m *monitor) {
	monitors.Lock()
	defer monitors.Unlock()
	monitors.running[key], m.users = m, 1
}

func release(key monitorKey, m *monitor) {
	monitors.Lock()
	m.users--
	last := m.users == 0
	if last {
		delete(monitors.running, key)
	}
	monitors.Unlock()
	if last {
		m.stop()
	}
}

// running returns nil if there is no monitor for key.
func running(key monitorKey) *monitor {
	monitors.Lock()
	defer monitors.Unlock()
	return monitors.running[key]
}

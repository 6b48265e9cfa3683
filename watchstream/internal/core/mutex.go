package core

import (
	"sync"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
)

// mutex is the Watcher's. It guards all engines, watches and backlogs. Nothing blocks or is copied
// under it, so the responses that its holder has queued are sent when it unlocks.
type mutex struct {
	plain sync.Mutex
	hub   *delivery.Hub
}

func (m *mutex) Lock() { m.plain.Lock() }

func (m *mutex) Unlock() {
	m.hub.Flush()
	m.plain.Unlock()
}

package core

import (
	"sync"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
)

// mutex is the Watcher's. It guards all engines, watches and backlogs. Nothing blocks or is copied
// under it, so the responses that its holder has queued are sent when it unlocks.
//
// Unlock may release the mutex and take it again several times, and may call an engine to resume a
// watch. So all state must be consistent before it is called, and no other lock may be held.
type mutex struct {
	plain sync.Mutex
	hub   *delivery.Hub
}

func (m *mutex) Lock() { m.plain.Lock() }

func (m *mutex) Unlock() {
	m.hub.Flush()
	m.plain.Unlock()
}

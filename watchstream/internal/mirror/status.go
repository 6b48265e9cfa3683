package mirror

import (
	"cmp"
	"time"
)

// Status has the fields of informer.Status, which describes them.
type Status struct {
	Synced            bool
	Revision          int64
	Keys, InvalidKeys int
	LastContact       time.Time
	LastError         error
}

// Status neither waits nor contacts etcd, and works after Stop.
func (m *Mirror) Status() Status {
	var status Status
	if s := m.store.current(); s != nil {
		status = Status{Synced: true, Revision: s.revision, Keys: s.Len()}
		if s.decoded != nil {
			status.InvalidKeys = s.decoded.InvalidKeys()
		}
	}
	status.LastContact, _ = m.monitor.times()
	status.LastError = cmp.Or(m.stopped(), m.monitor.failure())
	return status
}

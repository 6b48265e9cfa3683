package keyed

// Stats describe a Dispatcher at one moment. The package watchstream/metrics
// exports them to Prometheus.
type Stats struct {
	// Pending is the number of events that wait for their first attempt,
	// including those behind a failed event.
	Pending int
	// Running is the number of handlers that are running.
	Running int
	// Retrying is the number of keys whose oldest event waits to be retried.
	Retrying int
	// Delayed is the number of events from SubmitAfter that have not yet joined
	// their key's queue.
	Delayed int
	// Blocked is the number of events that wait for room under MaxPending.
	Blocked int

	// Handled counts the attempts that succeeded.
	Handled uint64
	// Failures counts the attempts that returned an error or panicked.
	Failures uint64
	// Retries counts the attempts that were not an event's first.
	Retries uint64
	// GaveUp counts the events that were reported with [ErrGaveUp].
	GaveUp uint64
	// Replaced counts the events that a later one replaced under Window.
	Replaced uint64
}

// Stats returns the current figures. It may be called from a handler, and after Stop.
func (d *Dispatcher[E]) Stats() Stats {
	d.mu.Lock()
	defer d.mu.Unlock()
	stats := d.stats
	stats.Pending, stats.Blocked = d.pending+d.backlog, d.blocked.Len()
	return stats
}

package informer

import "time"

func WithStallTimeout(d time.Duration) Option {
	return func(c *config) error {
		c.stallTimeout = d
		return nil
	}
}

// Backlogs returns the bytes that wait for all subscribers, and how many of
// them are due a resync.
func (inf *Informer) Backlogs() (bytes, resyncsDue int) {
	inf.store.mu.Lock()
	defer inf.store.mu.Unlock()
	for sub := range inf.store.subscribers {
		for _, q := range sub.backlog {
			bytes += q.Update.size()
		}
		if sub.resync {
			resyncsDue++
		}
	}
	return bytes, resyncsDue
}

package watchstream

import (
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/failover"
	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
)

// Stats is a snapshot of a [Watcher]. The unsigned fields only ever grow.
type Stats struct {
	// Watches is the number of Watch calls that have neither ended nor been cancelled.
	Watches int
	// PausedWatches is how many of them are paused because of their backlog.
	PausedWatches int
	// Feeds is the number of watches on the server. Many Watch calls can share one.
	Feeds int

	// Streams is the number of gRPC streams, open or being opened.
	Streams int
	// StalledStreams is how many of them are not working and have nowhere better to go.
	StalledStreams int

	// Members is the number of members, or proxies, that the client's endpoints lead to. It is 0
	// while they are not being checked: with [WithStallTimeout] at zero, or while a Watcher that
	// is not from [NewClient] has no watch.
	Members int
	// UnwellMembers is how many of them are unreachable, silent, without a leader, behind the
	// others, defragmenting, of another cluster, or learners.
	UnwellMembers int

	// QueueDepth is the number of creates and cancels that wait to be sent.
	QueueDepth int
	// QueuePeak is the highest that QueueDepth has been.
	QueuePeak int

	// BacklogBytes is the size of the responses that wait for their consumers, in channels too.
	BacklogBytes int64
	// BacklogPeakBytes is the highest that BacklogBytes has been.
	BacklogPeakBytes int64
	// OldestUnread is how long the oldest of those responses has waited, or 0 if there is none.
	// [Watcher.Watches] shows whose it is.
	OldestUnread time.Duration

	// EventsDelivered counts events, once for each watch that was given them.
	EventsDelivered uint64
	// CancelsSent counts cancel requests sent to the server.
	CancelsSent uint64
	// CancelsCoalesced counts cancellations that needed no request, because others still used the same
	// watch on the server, the server did not have it yet, or its whole stream was closed.
	CancelsCoalesced uint64
	// Reconnects counts the times that a stream was given up and opened again.
	Reconnects uint64
	// Stalls counts the times that a stream was found not to be working.
	Stalls uint64
	// Pauses counts the times that a watch was paused.
	Pauses uint64
	// SecondAttempts counts the reads, logins and lease renewals that a client from [NewClient] sent
	// again because the first attempt was held up. The renewals of one stream count once.
	SecondAttempts uint64
}

// Stats returns the Watcher's present figures. Its cost grows with the number of watches that have
// something unread, but it holds up none of them. It works after Close.
func (w *Watcher) Stats() Stats {
	pool := w.core().Pool()
	streams, c := pool.Counters()
	backlogs := w.core().Backlogs()
	router := pool.Router.(*failover.Client)
	members, unwell := router.Survey(), 0
	for _, m := range members {
		if m.Symptom != health.None {
			unwell++
		}
	}
	return Stats{
		Watches:          c.Watches,
		PausedWatches:    c.Paused,
		Feeds:            c.Watchers,
		Streams:          c.Streams,
		StalledStreams:   streams.Stalled,
		SecondAttempts:   router.SecondAttempts(),
		Members:          len(members),
		UnwellMembers:    unwell,
		QueueDepth:       c.Depth,
		QueuePeak:        c.Peak,
		BacklogBytes:     backlogs.Bytes,
		BacklogPeakBytes: backlogs.PeakBytes,
		OldestUnread:     backlogs.Age,
		EventsDelivered:  c.Delivered,
		CancelsSent:      c.CancelsSent,
		CancelsCoalesced: c.CancelsCoalesced,
		Reconnects:       streams.Reconnects,
		Stalls:           streams.Stalls,
		Pauses:           c.Pauses,
	}
}

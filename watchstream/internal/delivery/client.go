package delivery

import (
	"sync/atomic"
	"time"
)

// Client describes to people the remote stream that an [Outlet] serves. Its fields do not change, and its
// methods need no mutex.
type Client struct {
	// Name tells it from all others. The client chose UserAgent and CertificateName, which may be "".
	Name, Address, UserAgent, CertificateName string
	Since                                     time.Time

	watches, revision atomic.Int64
	// sendBegan is the time from Since to the start of the send in progress, or 0 if there is none.
	sendBegan atomic.Int64
}

// BeginSend says that a response is being handed to gRPC.
func (c *Client) BeginSend() { c.sendBegan.Store(int64(max(1, time.Since(c.Since)))) }

// EndSend says that gRPC has taken that response, whose header has the given revision, or 0 for none.
func (c *Client) EndSend(revision int64) {
	c.sendBegan.Store(0)
	if revision > 0 {
		c.revision.Store(revision)
	}
}

// Blocked returns how long the send in progress has taken, or 0.
func (c *Client) Blocked() time.Duration {
	if began := c.sendBegan.Load(); began > 0 {
		return max(0, time.Since(c.Since)-time.Duration(began))
	}
	return 0
}

// Watches returns how many watches it has.
func (c *Client) Watches() int { return int(c.watches.Load()) }

// Revision returns the last one that it was sent, or 0.
func (c *Client) Revision() int64 { return c.revision.Load() }

// Clients returns those of all open outlets. It takes the mutex.
func (h *Hub) Clients() []*Client {
	h.lock()
	defer h.unlock()
	return h.clients.Values()
}

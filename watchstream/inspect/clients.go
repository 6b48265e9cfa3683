package inspect

import (
	"cmp"
	"slices"
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/delivery"
)

// client is one stream of a remote client.
type client struct {
	Name            string  `json:"name"`
	Address         string  `json:"address"`
	UserAgent       string  `json:"user_agent"`
	CertificateName string  `json:"certificate_name"`
	Age             float64 `json:"age_seconds"`
	Watches         int     `json:"watches"`
	Revision        int64   `json:"last_revision_sent"`
	// Blocked is set once a send has waited for stuckAfter. BlockedFor is 0 until then.
	Blocked    bool    `json:"blocked"`
	BlockedFor float64 `json:"blocked_seconds"`
}

// listClients lists first those that have been blocked for longest, and then those with most watches.
func (s *snapshot) listClients(all []*delivery.Client, limit int) {
	s.Clients = make([]client, len(all))
	for i, c := range all {
		s.Clients[i] = client{
			Name: c.Name, Address: c.Address, UserAgent: c.UserAgent, CertificateName: c.CertificateName,
			Age: time.Since(c.Since).Seconds(), Watches: c.Watches(), Revision: c.Revision(),
		}
		if blocked := c.Blocked(); blocked >= stuckAfter {
			s.Clients[i].Blocked, s.Clients[i].BlockedFor = true, blocked.Seconds()
			s.Totals.BlockedClients++
		}
	}
	slices.SortFunc(s.Clients, func(a, b client) int {
		return cmp.Or(cmp.Compare(b.BlockedFor, a.BlockedFor), b.Watches-a.Watches, cmp.Compare(a.Name, b.Name))
	})
	s.Totals.Clients, s.Clients = len(all), s.Clients[:min(limit, len(all))]
	for i := range s.Clients {
		c := &s.Clients[i]
		c.Name, c.Address, c.UserAgent, c.CertificateName = text(c.Name), text(c.Address), text(c.UserAgent), text(c.CertificateName)
	}
}

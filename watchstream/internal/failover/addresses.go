package failover

import (
	"context"
	"net"
	"slices"

	"github.com/watchstream/etcdwatch/watchstream/internal/failover/health"
)

// otherAddress returns an address of c's endpoint that c does not lead to, or "" to dial by name. A
// dialer tries a name's addresses in order, so by itself it would keep reaching the same member.
func (m *monitor) otherAddress(c *connection) string {
	far := c.peer.Load()
	host, port, err := net.SplitHostPort(health.HostOf(c.endpoint))
	if far == nil || err != nil || net.ParseIP(host) != nil {
		return ""
	}
	// Client.Dial would check the certificate against the address, in place of the name.
	if _, balanced := c.channel.(pinned); !balanced && far.AuthInfo != nil && far.AuthInfo.AuthType() != "insecure" {
		return ""
	}
	ctx, cancel := context.WithTimeout(m.ctx, m.timeout)
	defer cancel()
	addresses, _ := net.DefaultResolver.LookupHost(ctx, host)
	// If the present address is not among them, the caller's dialer gives the name a meaning of its own.
	present := func(a string) bool { return net.JoinHostPort(a, port) == far.Addr.String() }
	if len(addresses) < 2 || !slices.ContainsFunc(addresses, present) {
		return ""
	}
	addresses = slices.DeleteFunc(addresses, present)
	// One of them may be down for good, so each try takes the next, and the last in a round is the name.
	if n := int(c.redials.Add(1)-1) % (len(addresses) + 1); n < len(addresses) {
		return net.JoinHostPort(addresses[(n+int(c.ID))%len(addresses)], port)
	}
	return ""
}

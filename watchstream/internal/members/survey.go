package members

import "github.com/watchstream/etcdwatch/watchstream/internal/health"

// Survey returns the condition of each member. It starts no check, so it returns nothing
// while no monitor is running.
func (c *Client) Survey() (all []health.Condition) {
	monitors.Lock()
	m := monitors.running[c.key]
	monitors.Unlock()
	if m != nil {
		m.locked(func() { all = m.health.Survey() })
	}
	return all
}

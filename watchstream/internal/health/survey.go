package health

import (
	"cmp"
	"net/url"
	"slices"
	"strings"
	"time"
)

// Condition describes a member to people.
type Condition struct {
	// Endpoint is where the member is, or "" if that is not known.
	Endpoint string
	// Symptom is Unconnected for an endpoint that the client has no connection to.
	Symptom Symptom
	// Avoided is set if new calls and streams are kept away from it.
	Avoided bool
	// Revision and RoundTrip are 0 until the member has answered.
	Revision  int64
	RoundTrip time.Duration
}

// Survey returns the condition of each member, in the order of their endpoints. A member that
// has stopped has no connection, so it is known only as an endpoint that is left over.
func (h *Health) Survey() []Condition {
	if h.Timeout == 0 {
		return nil
	}
	var all []Condition
	var left []string
	for _, e := range h.endpoints {
		left = append(left, hostOf(e))
	}
	slices.Sort(left)
	left = slices.Compact(left)
	endpoints := len(left)
	for _, m := range h.members {
		if !h.isOwn(m) {
			continue
		}
		all = append(all, Condition{
			Endpoint: cmp.Or(m.Endpoint, m.Addr), Symptom: m.symptom, Avoided: m.standing == shunned,
			Revision: m.revision(), RoundTrip: m.roundTrip,
		})
		left = slices.DeleteFunc(left, func(e string) bool { return e == hostOf(m.Addr) })
	}
	missing := len(left)
	if h.Reach == Streams {
		// etcd's balancer shows only IP addresses, which cannot be matched with host names.
		missing = min(missing, endpoints-len(all))
	}
	for i := 0; i < missing && h.now >= h.Timeout; i++ { // before that, connections may still be coming up
		c := Condition{Endpoint: left[i], Symptom: Unconnected, Avoided: true}
		if missing < len(left) {
			c.Endpoint = "one of " + strings.Join(left, ", ")
		}
		all = append(all, c)
	}
	slices.SortStableFunc(all, func(a, b Condition) int { return strings.Compare(a.Endpoint, b.Endpoint) })
	return all
}

// hostOf returns an endpoint without its scheme, and without any user name and password.
func hostOf(endpoint string) string {
	if u, err := url.Parse(endpoint); err == nil && u.Host != "" {
		return u.Host
	}
	return endpoint[strings.LastIndex(endpoint, "@")+1:]
}

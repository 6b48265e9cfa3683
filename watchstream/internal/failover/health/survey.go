package health

import (
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"
)

// Condition describes a member to people.
type Condition struct {
	Endpoint string
	// Symptom is None unless it has lasted. It is Unconnected for an endpoint with no connection.
	Symptom Symptom
	// Avoided is set if new calls and streams are kept away from it.
	Avoided bool
	// Revision and RoundTrip are 0 until the member has answered.
	Revision  int64
	RoundTrip time.Duration
}

// Survey returns the condition of each endpoint's best member, in the order of the endpoints.
func (h *Health) Survey() (all []Condition) {
	best := h.best()
	for _, name := range slices.Sorted(maps.Keys(h.endpoints)) {
		c := Condition{Endpoint: HostOf(name), Avoided: true}
		if m := h.find(func(m *member) bool { return m.Endpoint == name }); m != nil {
			if twin := h.twin(m); twin != nil && twin.well() {
				m = twin
			}
			c.Avoided, c.Revision, c.RoundTrip = !slices.Contains(best, m), m.revision, m.probe.took
			if h.lasting(m) {
				c.Symptom = m.symptom
			}
		} else if h.now-h.endpoints[name].answering >= h.timeout {
			c.Symptom = Unconnected
		}
		all = append(all, c)
	}
	return all
}

// HostOf returns an endpoint without its scheme, and without any user name and password.
func HostOf(endpoint string) string {
	if u, err := url.Parse(endpoint); err == nil && u.Host != "" {
		return u.Host
	}
	return endpoint[strings.LastIndex(endpoint, "@")+1:]
}

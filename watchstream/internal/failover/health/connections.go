package health

// planConnections dials an endpoint again if that may do better than the connection that it has, and
// closes the worse of the two.
func (h *Health) planConnections() {
	for _, m := range h.members {
		e := h.endpoints[m.Endpoint]
		switch {
		case h.superfluous(m):
			h.plan.Drop = append(h.plan.Drop, m.ID)
		case h.now >= e.nextDial && h.worthRedialling(m):
			h.plan.Redial = append(h.plan.Redial, m.ID)
			e.nextDial = h.now + e.backoff.Next()
		case h.now-e.nextDial > e.backoff.Limit:
			e.backoff.Reset()
		}
	}
}

// twin returns another connection to m's endpoint, or nil.
func (h *Health) twin(m *member) *member {
	return h.find(func(r *member) bool { return r != m && r.Endpoint == m.Endpoint })
}

// worthRedialling holds for a silent member, because a NAT may have forgotten the connection. It holds
// for any symptom of the only endpoint, because that may stand for several members.
func (h *Health) worthRedialling(m *member) bool {
	if !h.lasting(m) || (m.symptom != Silent && len(h.endpoints) > 1) {
		return false
	}
	if twin := h.twin(m); twin != nil && (!h.lasting(twin) || twin.streams == 0) {
		return false
	}
	// It is not urgent while another member does the work.
	return h.find((*member).well) == nil || h.now-m.since >= 3*h.timeout
}

// superfluous reports whether m has no streams, and its endpoint has a connection that is as good.
func (h *Health) superfluous(m *member) bool {
	settled := func(r *member) bool { return r.checked() || h.lasting(r) }
	twin := h.twin(m)
	if twin == nil || m.streams > 0 || !settled(m) || !settled(twin) {
		return false
	}
	if m.symptom.severity() != twin.symptom.severity() {
		return m.symptom.severity() > twin.symptom.severity()
	}
	return twin.streams > 0 || m.ID > twin.ID
}

package health

// chooseCluster follows the cluster that most endpoints belong to, and in a tie the present one. An
// endpoint that has gone still counts for a while, so that restarting the other members does not hand
// the client to an address that has come back as a cluster of its own.
func (h *Health) chooseCluster() {
	for _, m := range h.members {
		e := h.endpoints[m.Endpoint]
		if m.clusterID != 0 {
			e.cluster = m.clusterID
		}
		if m.symptom != Silent {
			e.answering = h.now
		}
	}
	for _, m := range h.members {
		if m.clusterID != h.cluster && h.votes(m.clusterID) > h.votes(h.cluster) {
			h.cluster = m.clusterID
		}
	}
}

func (h *Health) votes(cluster uint64) (n int) {
	for _, e := range h.endpoints {
		if cluster != 0 && e.cluster == cluster && h.now-e.answering < 5*h.timeout {
			n++
		}
	}
	return n
}

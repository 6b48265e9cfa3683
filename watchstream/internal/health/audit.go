package health

import (
	"time"

	"github.com/watchstream/etcdwatch/watchstream/internal/backoff"
	"github.com/watchstream/etcdwatch/watchstream/internal/wire"
)

// audit is a quorum read that compares the cluster with what the streams have seen. It finds a
// rollback, and it finds a lag when there is no other member to compare with. At most one is in
// flight.
type audit struct {
	inFlight bool
	next     time.Duration
	// backoff spaces out the reads when the user is refused, since etcd may log each refusal.
	backoff backoff.Backoff
	// contradictions counts the reads in a row whose revision was below one that a stream has seen.
	contradictions int
}

func (h *Health) auditPeriod() time.Duration { return 5 * h.Timeout }

func (h *Health) startAudit() {
	if h.audit.inFlight {
		return
	}
	for s := range h.streams.All() {
		if h.needsAudit(s) && h.check(s.member, Quorum, s) {
			h.audit.inFlight, h.audit.next = true, h.now+h.auditPeriod()
			for s := range h.streams.All() {
				s.audited = s.History
			}
			return
		}
	}
}

func (h *Health) needsAudit(s *Stream) bool {
	m := s.member
	// Without a cluster id it is not etcd behind the stream, and revisions prove nothing.
	if m == nil || s.Dialect == wire.Unknown || s.History.ClusterID == 0 || m.symptom == Leaderless || m.symptom == Silent {
		return false
	}
	// Read soon: once new writes have passed the old revision, a rollback cannot be proved.
	low := m.proxy || m.revision() < s.History.Revision
	first := !m.audited && s.Head < s.History.Revision && h.now-m.quorum.asked >= h.grace()
	if low && (first || h.audit.contradictions > 0) {
		return true
	}
	peer := h.find(func(r *member) bool { return r != m && r.standing == trusted && r.latest.Revision > 0 })
	return h.now >= h.audit.next && (low || peer == nil || !m.hasRevision())
}

// audited takes the answer to an audit, and ends the watches that it proves were rolled back.
func (h *Health) audited(c Check, a Answer) {
	h.audit.inFlight = false
	switch a.Outcome {
	case Refused:
		h.audit.next = h.now + h.audit.backoff.Next()
	case Answered:
		h.audit.backoff.Reset()
		h.tryTokenAgain() // by now the client's own calls may have renewed its token
	default:
	}

	var orders []Order
	m := h.member(c.Member)
	if m != nil && (a.Outcome == Answered || a.Outcome == Refused) {
		m.audited = true
	}
	for s := range h.streams.All() {
		seen := s.audited
		// A member that still has the revision was not rolled back, whatever the read says.
		if a.Revision == 0 || a.ClusterID != seen.ClusterID || m == nil || (!m.proxy && m.revision() >= seen.Revision) {
			continue
		}
		if err := seen.Contradiction(a.ClusterID, a.Revision); err != nil {
			orders = append(orders, Order{Stream: s, Action: End, Err: err, History: seen})
		}
	}
	if h.audit.contradictions++; len(orders) == 0 || h.audit.contradictions == Witnesses {
		h.audit.contradictions = 0
		h.plan.Orders = append(h.plan.Orders, orders...)
	}
}

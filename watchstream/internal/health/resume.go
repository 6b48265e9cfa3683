package health

// A silent member may only be paused: etcd stops serving while it defragments, which it usually
// does just after a compaction. If its streams wait, they go on where they were. If they move,
// every watch whose cursor was compacted ends. So before they move, we ask the new home whether it
// still has the history that they need. If it does not, or does not say, they wait a while, as
// the stock client does.

// prospect says whether the streams of a silent member could resume on home.
type prospect uint8

const (
	unasked prospect = iota
	asking
	resumable
	compacted
)

// mayResume reports whether s is to leave m for home now.
func (h *Health) mayResume(s *Stream, m *member) bool {
	if m.symptom != Silent || s.Oldest == 0 || s.Oldest+1 >= h.home.revision() {
		return true
	}
	if m.prospect == unasked && h.now >= m.nextQuestion {
		m.prospect, m.nextQuestion = asking, h.now+h.grace()
		h.plan.Checks = append(h.plan.Checks,
			Check{Member: h.home.ID, Kind: Past, Revision: m.oldest + 1, Limit: h.limit(h.home), Stream: s, About: m.ID},
			Check{Member: m.ID, Kind: Ping, Limit: h.limit(m), About: m.ID})
	}
	wait := 5 * h.Timeout
	if m.reachable { // it answers pings, so only its store is held up
		wait *= 6
	}
	return m.prospect == resumable || h.now-m.since >= wait
}

// heardAbout takes the answer to a check that mayResume has made.
func (h *Health) heardAbout(c Check, a Answer) {
	switch m := h.member(c.About); {
	case m == nil:
	case c.Kind == Ping:
		m.reachable = a.Outcome == Answered
	case m.prospect != asking:
	case a.Outcome == Compacted:
		m.prospect = compacted
	case a.Outcome == Failed || a.Outcome == Missed:
		m.prospect = unasked
	default:
		m.prospect = resumable
	}
}

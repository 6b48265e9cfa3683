package health

import "time"

// A silent member may only be paused: etcd stops serving while it defragments, which it usually
// does just after a compaction. If its streams wait, they go on where they were. If they move,
// every watch whose cursor was compacted ends. So before they move, we ask the new home whether it
// still has the history that they need. If it does not, or cannot answer, they wait a while, as the
// stock client does.

// prospect is what is known of whether the streams of a silent member could resume on home.
type prospect struct {
	// questions counts the times that home was asked. first and next are the times of the first
	// question, and of the earliest that may follow.
	questions   int
	first, next time.Duration
	// asked is set while a question is in flight, and for good once one is answered.
	asked, resumable bool
	// reachable is set once the silent member has answered a ping.
	reachable bool
}

// mayResume reports whether s is to leave m for home now.
func (h *Health) mayResume(s *Stream, m *member) bool {
	if m.symptom != Silent || s.Oldest == 0 || s.Oldest+1 >= h.home.revision() {
		return true
	}
	p := &m.prospect
	if !p.asked && h.now >= p.next {
		if p.questions == 0 {
			p.first = h.now
		}
		p.asked, p.next = true, h.now+doubled(h.grace(), p.questions)
		p.questions++
		h.plan.Checks = append(h.plan.Checks,
			Check{Member: h.home.ID, Kind: Past, Revision: m.oldest + 1, Limit: h.limit(h.home), Stream: s, About: m.ID},
			Check{Member: m.ID, Kind: Ping, Limit: h.limit(m), About: m.ID})
	}
	wait := 5 * h.Timeout
	if p.reachable { // so only its store is held up
		wait *= 6
	}
	return p.resumable || h.now-p.first >= wait
}

// heardAbout takes the answer to a check that mayResume has made.
func (h *Health) heardAbout(c Check, a Answer) {
	m := h.member(c.About)
	if m == nil || m.prospect.questions == 0 { // its symptom has changed since
		return
	}
	switch p := &m.prospect; {
	case c.Kind == Ping:
		p.reachable = p.reachable || a.Outcome == Answered
	case a.Outcome == Answered || a.Outcome == Refused: // a user who may not read would never learn more
		p.resumable = true
	case a.Outcome != Compacted:
		p.asked = false
	}
}
